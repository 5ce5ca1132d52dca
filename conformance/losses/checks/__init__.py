"""The checks of a loss. Each is one function under ``@check``, and reports list them in the order of these imports."""

from conformance.losses.checks import every_case, reuse, bad_target, device, training, compiled  # noqa: F401, I001
from conformance.losses.checks.registry import CHECKS, checks_of, probes

__all__ = ["CHECKS", "checks_of", "probes"]
