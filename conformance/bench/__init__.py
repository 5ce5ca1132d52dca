"""``conformance bench``: time and memory of any adapters, side by side in one run."""
