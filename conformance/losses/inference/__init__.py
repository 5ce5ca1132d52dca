"""Inference of an adapter for a plain function, by calling the function on real ranks and judging its values."""
