"""``conformance bench``: measures the time and memory of adapters, side by side in one run."""
