"""Checking training: a ``declared`` step, or two commands for ``parity``. They share ``recorder`` and ``judge``."""
