"""Running one case again with changes: to shrink a failure, or from a script for a bug report."""
