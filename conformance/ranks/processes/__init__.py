"""The processes that run the tests: starting, reusing and ending the ranks of real process groups."""
