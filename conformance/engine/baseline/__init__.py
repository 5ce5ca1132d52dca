"""Baselines: TOML files that record a team's known failures, and which cases have run before."""
