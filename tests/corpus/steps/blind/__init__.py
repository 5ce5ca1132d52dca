"""Training steps that were written from the docs alone, before the suite ran on any of them."""
