"""A blind round: four correct sharded cross-entropy losses, and thirty faulty variants of them."""
