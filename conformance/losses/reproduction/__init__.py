"""Small reproductions of a loss's failure, for a bug report: the smallest input, and a test that stands alone."""
