"""From what the ranks observed to results. Nothing here needs a process group."""
