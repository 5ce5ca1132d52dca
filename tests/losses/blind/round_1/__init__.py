"""The first blind round."""
