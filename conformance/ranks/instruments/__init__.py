"""Instruments that observe a loss on a rank: its collectives, where its tensors would be on a GPU, and global state."""
