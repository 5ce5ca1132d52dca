"""Leases on GPUs, so that two groups never share one: NCCL can deadlock if they do.

A lease is a file lock, which the system frees when its holder dies. A process takes all its GPUs at once
and holds none while it waits, so there is no deadlock. Only the waiter that holds the "turnstile" lock may take
GPUs, so a large request is not starved by small ones.
"""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from conformance.core.errors import UsageError

LONGEST_WAIT = 3600.0


class Lease:
    """Exclusive use of some GPUs, until ``release`` is called or the process ends."""

    def __init__(
        self, gpus: Sequence[str], count: int, folder: Path | None = None, longest_wait: float = LONGEST_WAIT
    ) -> None:
        """Wait until ``count`` of ``gpus`` are free, and lock them. All processes must use the same names for GPUs."""
        folder = folder or Path(tempfile.gettempdir(), f"xent-leases-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        self._locks: dict[int, IO[str]] = {}
        deadline = time.monotonic() + longest_wait
        with contextlib.ExitStack() as waiting:
            turnstile = None
            while True:
                if turnstile is None and (turnstile := _try_lock(folder / "turnstile")):
                    waiting.enter_context(turnstile)
                if turnstile and self._take(gpus, count, folder):
                    return
                if time.monotonic() > deadline:
                    raise UsageError(f"waited {longest_wait:g} s for {count} GPU(s) that other runs of the suite hold")
                time.sleep(0.02)

    @property
    def indices(self) -> list[int]:
        """The indices of the leased GPUs in ``gpus``."""
        return list(self._locks)

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].close()

    def _take(self, gpus: Sequence[str], count: int, folder: Path) -> bool:
        for index, name in enumerate(gpus):
            if len(self._locks) < count and (lock := _try_lock(folder / f"gpu-{name.replace('/', '_')}")):
                self._locks[index] = lock
        if len(self._locks) < count:
            self.release()
        return len(self._locks) == count


def visible_gpus(count: int) -> list[str]:
    """Return machine-wide names for this process's ``count`` GPUs, from ``CUDA_VISIBLE_DEVICES`` if it is set."""
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return named[:count] if len(named) >= count else [str(index) for index in range(count)]


def _try_lock(path: Path) -> IO[str] | None:
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
