"""A second round of faulty RL and multi-token losses, written without sight of the suite."""
