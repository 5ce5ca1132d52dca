"""Training steps, right and faulty, for ``conformance.trainer``."""
