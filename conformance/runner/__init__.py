"""Running cases on real process groups."""
