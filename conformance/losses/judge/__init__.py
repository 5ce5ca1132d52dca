"""Comparing results with the reference, and describing failures: plain functions that need no process group."""
