"""The fourth round of faulty losses that were written without sight of the suite."""
