"""Checking training."""
