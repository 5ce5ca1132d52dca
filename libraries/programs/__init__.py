"""The frameworks whose own training programs are checked."""
