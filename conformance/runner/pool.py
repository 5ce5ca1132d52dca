"""A lasting pool of ranks, and one round of work on it that always ends."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait

from conformance.cases.case import Grouping
from conformance.errors import UsageError
from conformance.observation import Lost, Observation, Outcome
from conformance.runner import frames, wire, zygote
from conformance.runner.arbiter import Arbiter
from conformance.runner.placement import Placement
from conformance.runner.rank import stack_file

START_TIMEOUT = 300.0
TEARDOWN_TIMEOUT = 10.0
# How long the others get once a rank has raised outside a step, where they may wait for it unseen.
SETUP_GRACE = 0.5
OUTPUT_KEPT = 1500


class Pool:
    def __init__(self, placement: Placement, environment: Mapping[str, str]) -> None:
        self._zygote = zygote.get(environment)
        self._directory = tempfile.mkdtemp(dir=self._zygote.directory)
        self._pids: list[int] = []
        self._channels: list[Connection] = []
        self._outputs: dict[int, int] = {}  # rank by descriptor
        self._tails: dict[int, bytes] = defaultdict(bytes)
        try:
            self._start(placement)
        except BaseException:
            self.kill()
            raise

    def run(self, request: wire.Prepare | wire.Step, timeout: float) -> Outcome:
        """After an outcome with ``lost`` set, the pool is dead."""
        return self._round([request] * len(self._pids), request.case.grouping, timeout)

    def close(self) -> None:
        """Let the ranks tear down, then end them."""
        try:
            for rank in range(len(self._channels)):
                self._send(rank, None)
            deadline, pending = time.monotonic() + TEARDOWN_TIMEOUT, list(self._channels)
            while pending and (ready := self._wait(pending, deadline)):
                pending = [channel for channel in pending if channel not in ready]
        finally:
            self.kill()

    def kill(self) -> list[int]:
        """End every rank at once; return their exit codes."""
        pids, self._pids = self._pids, []
        codes = self._zygote.stop(pids) if pids else []
        while self._channels:
            self._channels.pop().close()
        while self._outputs:
            os.close(self._outputs.popitem()[0])
        shutil.rmtree(self._directory, ignore_errors=True)
        return codes

    def _start(self, placement: Placement) -> None:
        world = len(placement.devices)
        for rank in range(world):
            ours, theirs = Pipe()
            output, printing = os.pipe()
            self._channels.append(ours)
            self._outputs[output] = rank
            with theirs, open(printing, "wb"):
                self._pids.append(self._zygote.fork(theirs.fileno(), printing))
        starts = [
            wire.Start(rank, world, placement.backend, device, self._directory)
            for rank, device in enumerate(placement.devices)
        ]
        outcome = self._round(starts, Grouping(world, world), START_TIMEOUT)
        if not outcome.finished:
            why = outcome.lost.message if outcome.lost else next(iter(outcome.errors.values())).summary
            raise UsageError(f"could not start {world} ranks on {placement.backend}: {why}")

    def _round(self, requests: Sequence[object], grouping: Grouping, timeout: float) -> Outcome:
        arbiter = Arbiter(grouping)
        seen: dict[int, Observation] = {}
        self._tails.clear()
        for rank, request in enumerate(requests):
            self._send(rank, request)
        deadline, stepping = time.monotonic() + timeout, isinstance(requests[0], wire.Step)
        while len(seen) < len(requests):
            ready = self._wait(self._channels, deadline)
            if not ready:
                gave_up = not stepping and any(observation.raised for observation in seen.values())
                return Outcome(seen, None if gave_up else self._hang(seen, arbiter, timeout), arbiter.traffic())
            for rank in sorted(map(self._channels.index, ready)):
                try:
                    message = wire.receive(self._channels[rank])
                except (EOFError, OSError):
                    return Outcome(seen, self._crash(rank), arbiter.traffic())
                if isinstance(message, wire.Collective):
                    for released in arbiter.announce(rank, message):
                        self._send(released, True)
                else:
                    seen[rank] = message
                    arbiter.finish(rank, bool(message.raised and not message.raised.stranded))
                    if message.raised and not stepping:
                        deadline = min(deadline, time.monotonic() + SETUP_GRACE)
                for stranded in arbiter.stranded():
                    self._send(stranded, False)
        return Outcome(seen, None, arbiter.traffic())

    def _send(self, rank: int, message: object) -> None:
        with contextlib.suppress(OSError):  # a dead rank shows when its channel is read
            wire.send(self._channels[rank], message)

    def _wait(self, channels: list[Connection], deadline: float) -> list[Connection]:
        """The channels with something to read, or none at the deadline. Meanwhile, drain the output."""
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([*channels, *self._outputs], left)
            for descriptor in (item for item in ready if isinstance(item, int)):
                rank, data = self._outputs[descriptor], os.read(descriptor, 1 << 16)
                self._tails[rank] = (self._tails[rank] + data)[-OUTPUT_KEPT:]
                if not data:
                    del self._outputs[descriptor]
                    os.close(descriptor)
            if found := [item for item in ready if isinstance(item, Connection)]:
                return found
        return []

    def _stack(self, rank: int) -> list[str]:
        with contextlib.suppress(OSError), open(stack_file(self._directory, rank), errors="replace") as dump:
            return frames.from_dump(dump.read())
        return []

    def _crash(self, rank: int) -> Lost:
        stack = self._stack(rank)
        code = self.kill()[rank]
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"
        hint = ", which is also how the system ends a process that is out of memory" if code == -signal.SIGKILL else ""
        lines = [f"rank {rank} {how}{hint}", *stack]
        if output := self._tails[rank].decode(errors="replace").strip():
            lines += ["its last output:", *(f"  {line}" for line in output.splitlines()[-8:])]
        return Lost("crash", f"a rank {how}", "\n".join(lines))

    def _hang(self, seen: dict[int, Observation], arbiter: Arbiter, timeout: float) -> Lost:
        pending = [rank for rank in range(len(self._pids)) if rank not in seen]
        for rank in pending:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and not all(map(self._stack, pending)):
            time.sleep(0.02)
        time.sleep(0.02)  # a dump is written a frame at a time

        # Ranks that only wait for another come last: the cause is with those that don't.
        states: dict[str, list[int]] = defaultdict(list)
        for rank in sorted(range(len(self._pids)), key=lambda rank: rank in arbiter.waiting):
            if rank in seen:
                raised = seen[rank].raised
                state = f"raised in {raised.phase}: {raised.summary}" if raised else "finished"
            else:
                doing = f"waiting for the others in {arbiter.waiting[rank]}" if rank in arbiter.waiting else "stuck"
                state = "\n".join([doing, *self._stack(rank)])
            states[state].append(rank)
        self.kill()
        lines = [f"rank {', '.join(map(str, ranks))}: {state}" for state, ranks in states.items()]
        return Lost("hang", "a hang", "\n".join([f"a hang: timed out after {timeout:.3g} s", *lines]))
