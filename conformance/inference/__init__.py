"""From a plain function to an adapter, by trying it on real ranks."""
