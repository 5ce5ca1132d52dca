"""The errors that mean "could not run", as opposed to "does not conform"."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The run cannot start or go on: a bad argument, a failed import, or a missing back end."""


class DeclarationError(UsageError):
    """An adapter's keywords are wrong."""


class NoAdapter(UsageError):
    """The user named a plain function, with no ``@adapter``. The caller may then try to infer how to call it."""


class SuiteFault(UsageError):
    """The suite's own code failed, so nothing can be said of the loss."""

    def __init__(self, what: str, torch_version: str) -> None:
        super().__init__(f"a fault of the suite on torch {torch_version}, not of the loss, while {what}")


class BrokenPlugin(UsageError):
    """An implementation that another package registered does not load. The other implementations can still run."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a suffix for a message about an unknown word: the nearest choice, else all choices if few, else ""."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"; did you mean {by_lower[close[0]]!r}?"
    return f"; choose from {', '.join(sorted(by_lower.values()))}" if 0 < len(by_lower) <= 24 else ""
