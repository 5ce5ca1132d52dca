"""A run's results, and its reports: for the terminal, and as JSON, JUnit XML, Markdown and HTML."""
