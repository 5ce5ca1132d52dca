"""Which cases a run has for an adapter, and whether enough of them were checked."""
