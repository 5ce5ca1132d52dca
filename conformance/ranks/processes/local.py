"""Ranks that the suite starts itself on this machine, and can therefore restart."""

import contextlib
import os
import re
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe, wait

from conformance.core.errors import UsageError
from conformance.core.ids import Grouping
from conformance.core.settings import Settings
from conformance.ranks.instruments import frames
from conformance.ranks.instruments.observation import Lost, Outcome
from conformance.ranks.processes import leases, placement, wire, zygote
from conformance.ranks.processes.placement import Placement
from conformance.ranks.processes.pool import Pool
from conformance.ranks.processes.rank import stack_file

START_TIMEOUT = 300.0
OUTPUT_KEPT = 1500
# What torch and the driver print on a device assert. It is searched for as output arrives, since NCCL's watchdog then
# aborts the rank with backtraces far longer than the OUTPUT_KEPT bytes that are kept.
DEVICE_ASSERT = re.compile(rb"device-side assert|block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\] Assertion")


class LocalHost:
    """The ``Host`` that forks new ranks on this machine."""

    is_local = True

    def __init__(self, settings: Settings) -> None:
        placement.check_available(settings)
        self._settings = settings

    def place(self, world: int, devices: Collection[str], may_assert: bool) -> Placement:
        return placement.place(world, devices, self._settings)

    def open(self, placement: Placement, environment: Mapping[str, str]) -> Pool:
        with zygote.starting_processes():
            return LocalPool(placement, environment)

    def can_restart(self) -> bool:
        return True

    @contextlib.contextmanager
    def gpu(self, pool: Pool | None) -> Iterator[str]:
        if isinstance(pool, LocalPool) and pool.lease:
            yield f"cuda:{pool.lease.indices[0]}"
            return
        lease = leases.Lease(leases.visible_gpus(placement.gpu_count()), 1)
        try:
            yield f"cuda:{lease.indices[0]}"
        finally:
            lease.release()


class LocalPool(Pool):
    """Ranks forked from the zygote, a process that has already imported torch, with a lock on any GPUs they use."""

    def __init__(self, where: Placement, environment: Mapping[str, str]) -> None:
        self.channels = []
        self._zygote = zygote.get(environment)
        self._directory = tempfile.mkdtemp(dir=self._zygote.directory)
        self.lease: leases.Lease | None = None
        self._pids: list[int] = []
        self._outputs: dict[int, int] = {}  # rank by descriptor
        self._tails: dict[int, bytes] = defaultdict(bytes)
        self._asserted = False
        try:
            self._start(where)
        except BaseException:
            self._kill()
            raise

    def run(self, task: wire.Task, grouping: Grouping, timeout: float) -> Outcome:
        self._tails.clear()
        self._asserted = False
        return super().run(task, grouping, timeout)

    def close(self, gently: bool) -> str | None:
        try:
            return self.tear_down() if gently and self.channels else None
        finally:
            self._kill()

    def wait(self, channels: list[Connection], deadline: float) -> list[Connection]:
        """Wait as ``Pool.wait`` does, while reading the ranks' output so that no rank blocks on a full pipe."""
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([*channels, *self._outputs], left)
            for descriptor in (item for item in ready if isinstance(item, int)):
                rank, data = self._outputs[descriptor], os.read(descriptor, 1 << 16)
                self._asserted |= bool(DEVICE_ASSERT.search(self._tails[rank] + data))
                self._tails[rank] = (self._tails[rank] + data)[-OUTPUT_KEPT:]
                if not data:
                    del self._outputs[descriptor]
                    os.close(descriptor)
            if found := [item for item in ready if isinstance(item, Connection)]:
                return found
        return []

    def crash(self, rank: int) -> Lost:
        self.wait([], time.monotonic() + 0.02)  # collect the rank's last output
        stack = self._stack(rank)
        code = self._kill()[rank]
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"
        hint = ", which is also how the system ends a process that is out of memory" if code == -signal.SIGKILL else ""
        lines = [f"rank {rank} {how}{hint}", *stack]
        if output := self._tails[rank].decode(errors="replace").strip():
            lines += ["its last output:", *(f"  {line}" for line in output.splitlines()[-8:])]
        if self._asserted:
            return Lost("device assert", "a device-side assert", "\n".join(["a device-side assert", *lines]))
        return Lost("crash", f"a rank {how}", "\n".join(lines))

    def stacks(self, ranks: list[int]) -> dict[int, list[str]]:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and not all(map(self._stack, ranks)):
            time.sleep(0.02)
        time.sleep(0.02)  # a dump is written a frame at a time
        return {rank: self._stack(rank) for rank in ranks}

    def _stack(self, rank: int) -> list[str]:
        with contextlib.suppress(OSError), open(stack_file(self._directory, rank), errors="replace") as dump:
            return frames.from_dump(dump.read())
        return []

    def _start(self, where: Placement) -> None:
        devices = [where.borrowed or "cpu"]
        if where.gpus and not where.borrowed:
            self.lease = leases.Lease(leases.visible_gpus(placement.gpu_count()), where.gpus)
            devices = [f"cuda:{index}" for index in self.lease.indices]
        starts = []
        for rank in range(where.world):
            ours, theirs = Pipe()
            output, printing = os.pipe()
            self.channels.append(ours)
            self._outputs[output] = rank
            with theirs, open(printing, "wb"):
                self._pids.append(self._zygote.fork(theirs.fileno(), printing))
            starts.append(wire.Start(rank, where.world, where.backend, devices[rank % len(devices)], self._directory))
        outcome = self.round(starts, Grouping(where.world, where.world), START_TIMEOUT)
        if not outcome.finished:
            why = outcome.lost.message if outcome.lost else next(iter(outcome.errors.values())).summary
            raise UsageError(f"could not start {where.world} ranks on {where.backend}: {why}")

    def _kill(self) -> list[int]:
        """Kill every rank, release the pool's files and GPUs, and return the ranks' exit codes."""
        pids, self._pids = self._pids, []
        codes = self._zygote.stop(pids) if pids else []
        while self.channels:
            self.channels.pop().close()
        while self._outputs:
            os.close(self._outputs.popitem()[0])
        shutil.rmtree(self._directory, ignore_errors=True)
        if self.lease:
            self.lease.release()
        return codes
