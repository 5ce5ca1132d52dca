"""The sixth round of faulty losses that were written without seeing the cases."""
