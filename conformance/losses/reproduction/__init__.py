"""Small reproductions of a failure, for a bug report."""
