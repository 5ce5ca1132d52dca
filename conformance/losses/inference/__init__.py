"""Inference of an adapter for a plain function, by calling it on real ranks and comparing with a reference."""
