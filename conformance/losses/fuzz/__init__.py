"""``conformance fuzz``: a search for failures among randomly drawn problems, beyond the fixed table."""
