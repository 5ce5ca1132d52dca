"""How grave a failure is. ``docs/check-a-loss/checks.md`` defines each word."""

from collections.abc import Iterable
from typing import Literal

from conformance.core.errors import UsageError, suggest

Severity = Literal["wrong", "refuses", "side_effect", "unguarded", "imprecise"]
SEVERITIES: tuple[Severity, ...] = ("wrong", "refuses", "side_effect", "unguarded", "imprecise")  # the gravest first


def order(severity: str | None) -> int:
    """Return a sort key that puts the gravest first. None, as in the reports of old releases, counts as gravest."""
    return SEVERITIES.index(severity) if severity in SEVERITIES else 0


def parse(given: str | Iterable[str]) -> frozenset[str]:
    """Parse ``"wrong,refuses"`` or a list of such words. "all" stands for every severity."""
    words = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    chosen = {str(word).strip().lower().replace("-", "_") for word in words}
    if not chosen:
        raise UsageError(f"--fail-on is empty, so no run could fail; choose from {', '.join(SEVERITIES)}")
    for word in sorted(chosen - {*SEVERITIES, "all"}):
        raise UsageError(f"--fail-on has an unknown severity {word!r}{suggest(word, SEVERITIES)}")
    return frozenset(SEVERITIES if "all" in chosen else chosen)
