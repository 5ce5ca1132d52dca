"""Losses of known quality, on which the suite itself is tested."""
