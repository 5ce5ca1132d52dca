"""Faults of the suite's own code on a rank, which must never be blamed on the loss that it was watching."""

import contextlib
import traceback
from collections.abc import Iterator


class Faults:
    """A record of the first exception in the suite's own code on this rank."""

    def __init__(self) -> None:
        self._first: str | None = None

    @contextlib.contextmanager
    def blame_suite(self, doing: str) -> Iterator[None]:
        """Record an exception in the block as the suite's fault, even if the loss catches it later, and re-raise it.

        ``doing`` names the activity for the message, such as "reading a collective".
        """
        try:
            yield
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._first = self._first or f"{doing}: {type(error).__name__}: {error} ({where.filename}:{where.lineno})"
            raise

    def take(self) -> str | None:
        """Return the description of the recorded fault, or None, and clear it."""
        first, self._first = self._first, None
        return first
