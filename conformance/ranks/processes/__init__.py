"""The processes that run cases: starting, reusing and ending the ranks of real process groups."""
