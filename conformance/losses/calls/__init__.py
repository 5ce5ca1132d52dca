"""The only code that calls a loss on a rank: placing its inputs in memory, and recording what each call did."""
