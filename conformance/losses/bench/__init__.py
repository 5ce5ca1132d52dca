"""``conformance bench``: measures the time and memory of losses, side by side in one run."""
