"""Whole training scripts, for ``conformance parity``. They import only torch.

    python -m tests.corpus.runs NAME [OPTION=VALUE ...]

``NAME`` is a class in one of the modules here. Each overrides a little of ``script.Script``.
"""
