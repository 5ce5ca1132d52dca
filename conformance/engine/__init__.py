"""Loading, planning, running and the baseline. The engine knows a ``Subject``, and neither losses nor training."""
