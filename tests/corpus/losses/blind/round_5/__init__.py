"""The fifth round of faulty losses that were written blind."""
