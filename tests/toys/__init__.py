"""An extension of each kind, as docs/architecture.md shows them. Importing one registers it."""
