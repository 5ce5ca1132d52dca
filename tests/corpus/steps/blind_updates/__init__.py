"""Steps that a model wrote from the docs and public bug reports, with no sight of the cases or the tests."""
