"""Finding what a rank started, even if that left the rank's process group or outlived its parent. Linux only."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Collection
from pathlib import Path

_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Make this process the new parent of any descendant whose own parent dies."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_children(spared: Collection[int]) -> None:
    """Kill every child process that is not in ``spared``, and repeat until none is left.

    After ``adopt_orphans``, the children of a killed process become ours, so the next pass kills them too.
    """
    while doomed := _children().difference(spared):
        for pid in doomed:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                try:
                    os.kill(pid, signal.SIGKILL)
                except PermissionError:  # the child now runs as another user
                    spared = {*spared, pid}
                    continue
                os.waitpid(pid, 0)


def _children() -> set[int]:
    children, me = set(), os.getpid()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == me:
                children.add(int(stat.parent.name))
    return children
