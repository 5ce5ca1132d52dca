"""``conformance fuzz``: a search for failures among randomly drawn inputs, beyond the suite's fixed cases."""
