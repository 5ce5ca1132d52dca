"""Collecting the adapters that a module declares while it is imported."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator

from conformance.core.declaration import Adapter

_listeners: list[list[tuple[Adapter, str | None]]] = []


def announce(declared: Adapter) -> None:
    """Add a new adapter to the list of every ``listening`` block that is open."""
    for heard in _listeners:
        heard.append((declared, _module_being_imported()))


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[Adapter, str | None]]]:
    """Yield a list that collects each adapter declared in the block, with the name of the module that declared it."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def _module_being_imported() -> str | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "<module>")
    return next((frame.f_globals.get("__name__") for frame in frames), None)
