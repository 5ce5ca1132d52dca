"""The generator of docs/check-training/real-trainers.md."""
