"""Running a function in a separate process, so that a hang, a crash or a change of global state does no harm."""

import contextlib
import os
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from conformance.core.errors import UsageError
from conformance.ranks.processes import wire, zygote


def run(doing: str, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function(*arguments)`` in a new process, and return its result.

    A hang or a crash raises a ``UsageError`` whose message starts with ``doing``. A ``UsageError`` or
    ``KeyboardInterrupt`` from the function is raised unchanged, and any other ``Exception`` as a ``UsageError``.
    """
    with zygote.starting_processes():
        forker, (ours, theirs) = zygote.get(), Pipe()
        with theirs, open(os.devnull, "wb") as nowhere:
            pid = forker.fork(theirs.fileno(), nowhere.fileno())
    answer, hung = None, False
    try:
        with ours, contextlib.suppress(EOFError, OSError):
            wire.send(ours, wire.Task(function, arguments))
            hung = not ours.poll(timeout)
            answer = None if hung else wire.receive(ours)
    finally:
        (code,) = forker.stop([pid])
    if hung:
        raise UsageError(f"{doing}: the process had not finished after {timeout:g} s; --timeout allows more")
    if answer is None:
        raise UsageError(f"{doing}: it ended the process, with {f'signal {-code}' if code < 0 else f'code {code}'}")
    value, error = answer
    if error is not None:
        raise error
    return value


def serve(channel: Connection, task: wire.Task) -> None:
    """Run the task in the forked process, and send back ``(result, None)`` or ``(None, exception)``."""
    try:
        wire.send(channel, (task.function(*task.arguments), None))
    except (UsageError, KeyboardInterrupt) as error:
        wire.send(channel, (None, error))
    except Exception as error:
        wire.send(channel, (None, UsageError(f"{type(error).__name__}: {error}")))
