"""Plain data and small helpers that every layer uses: declarations, settings, case ids and errors."""
