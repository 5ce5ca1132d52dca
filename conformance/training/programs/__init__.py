"""A framework's own training program, checked by name: each of its splits is held to one rank by ``parity``."""
