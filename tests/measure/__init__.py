"""How well the suite judges: run ``python -m tests.measure``."""
