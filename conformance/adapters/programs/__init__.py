"""The frameworks' own training programs. Each module says how to start one on a tiny model, and lists its splits."""
