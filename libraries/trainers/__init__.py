"""The generator of docs/real-trainers.md."""
