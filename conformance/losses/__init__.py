"""Checking a loss: its results and gradients on every rank, against plain torch in fp64."""
