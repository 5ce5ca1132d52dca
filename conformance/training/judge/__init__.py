"""Judging recorded steps against those of a reference, whether they come from a command or from a declared step.

``gaps``, ``rows`` and ``traces`` compare two runs' tensors, data and activations, and ``evidence`` holds that for one
step. ``noise`` turns such a comparison into tolerances. ``checks`` judges, and ``locating`` and ``causes`` explain.
"""

from conformance.core.errors import UsageError


class Undecided(UsageError):
    """Something cannot be judged, which is neither a pass nor a failure. The message says why."""
