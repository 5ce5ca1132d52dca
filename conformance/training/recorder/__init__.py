"""The recorder, which runs inside a training script and writes down each optimizer step.

The script may live in an environment that has only torch, on Python 3.10 or later. So this package imports nothing but
the standard library, torch and, by relative imports, itself. It sends no collective: each rank writes its own shards.

``boot/sitecustomize.py`` gets it into the script, ``hooks`` into torch, and ``session`` is what it does there. On the
suite's own ranks, ``hooks.recording`` puts it around one call of a declared step.
"""
