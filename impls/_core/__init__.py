"""The private helpers of the public losses. Start with ``prologue.py``, which every loss calls first."""
