"""Collecting what ``@adapter`` and ``@trainer`` declare while a module is imported."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator

from conformance.core.declaration import Declaration

_listeners: list[list[tuple[Declaration, str | None]]] = []


def announce(declared: Declaration) -> None:
    """Add a new declaration to the list of every ``listening`` block that is open."""
    for heard in _listeners:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        importing = (frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>")
        heard.append((declared, next(importing, None)))


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[Declaration, str | None]]]:
    """Yield a list that collects each declaration made in the block, with the name of the module that declared it."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()
