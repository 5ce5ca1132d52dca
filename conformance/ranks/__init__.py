"""The ranks: the processes that run an implementation, and the instruments that watch it there."""
