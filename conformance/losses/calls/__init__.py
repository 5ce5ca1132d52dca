"""Running scenarios: the only code that calls an adapter on a rank, and the runner's side that drives it."""
