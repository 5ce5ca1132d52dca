"""What happens on a rank: the one piece of code that calls an adapter, and the stage on which checks do so."""
