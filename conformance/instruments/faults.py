"""Faults of the suite's own code on a rank, which must never be blamed on the loss that it was watching."""

import contextlib
import traceback
from collections.abc import Iterator


class Faults:
    def __init__(self) -> None:
        self._first: str | None = None

    @contextlib.contextmanager
    def ours(self, doing: str) -> Iterator[None]:
        """An exception in here is remembered, even if the loss above then catches it."""
        try:
            yield
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._first = self._first or f"{doing}: {type(error).__name__}: {error} ({where.filename}:{where.lineno})"
            raise

    def take(self) -> str | None:
        first, self._first = self._first, None
        return first
