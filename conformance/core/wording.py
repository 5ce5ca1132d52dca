"""Formatting numbers and text for messages."""

import re
from collections.abc import Iterable


def distinguishable(a: float, b: float) -> tuple[str, str]:
    """Format both numbers with enough digits to tell them apart."""
    digits = next((n for n in range(4, 16) if f"{a:.{n}g}" != f"{b:.{n}g}"), 15) + 2
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def kind_of(value: object) -> str:
    """Describe a value's type for a message, such as "a tuple of 2"."""
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def listing(names: Iterable[str], most: int = 4) -> str:
    """Join the first ``most`` names and count the rest, as in "a, b and 3 more"."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def printable(text: str) -> str:
    """Replace control and invalid characters by "?", so that a loss's text cannot control a terminal or break XML."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "?", text)


def percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else f"{100 * fraction:,.0f}%"
