"""What the tests and measurements run on: faulty and correct losses and training steps."""
