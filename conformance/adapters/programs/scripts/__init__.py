"""What a framework asks its users to write. These run in the commands, and import nothing of this package."""
