"""Checking other libraries, each in an environment of its own: run ``python -m libraries``."""
