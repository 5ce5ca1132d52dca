"""Losses over candidates, further ahead and with a mean over sequences, written without sight of the suite."""
