"""``conformance fuzz``: a search beyond the table."""
