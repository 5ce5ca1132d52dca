"""Baselines: a team's record of the failures that it knows of, and of what used to run."""
