"""A reusable pool of ranks, and the loop in which the runner, the suite's main process, runs one task on them."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

import torch

from conformance.core.errors import SuiteFault
from conformance.core.ids import Grouping
from conformance.ranks.instruments.arbiter import Arbiter
from conformance.ranks.instruments.observation import Collective, Lost, Observation, Outcome
from conformance.ranks.processes import wire
from conformance.ranks.processes.placement import Placement
from conformance.ranks.processes.rank import Rank

# Seconds that the other ranks get after one has raised in an untraced task. The runner does not see collectives there,
# so it cannot tell whether they are waiting for that rank.
SETUP_GRACE = 0.5
# The same after a rank's CUDA context is ruined: its part of a collective that has begun will never run.
RUIN_GRACE = 5.0
TEARDOWN_TIMEOUT = 30.0


class Pool(ABC):
    """The ranks of one world, with one channel to each. Subclasses know how the ranks are started and ended."""

    channels: list[Connection]

    def run(self, task: wire.Task, grouping: Grouping, timeout: float) -> Outcome:
        """Run ``task`` on every rank. If the outcome has ``lost`` set, the pool cannot be used again."""
        return self.round([task] * len(self.channels), grouping, timeout)

    @abstractmethod
    def close(self, gently: bool) -> str | None:
        """Stop using these ranks. If ``gently``, first call ``tear_down`` and return its result; else return None."""

    def tear_down(self) -> str | None:
        """Run the teardown of the adapter's ``setup`` on every rank. Return how it failed, or None if it did not."""
        world = len(self.channels)
        outcome = self.run(wire.Task(Rank.tear_down, (), traced=False), Grouping(world, world), TEARDOWN_TIMEOUT)
        for error in outcome.errors.values():
            return f"raised {error.summary}, at {error.where}"
        return None if outcome.lost is None else f"ended in {outcome.lost.cause}"

    @abstractmethod
    def wait(self, channels: list[Connection], deadline: float) -> list[Connection]:
        """Return those of ``channels`` that have a message, or an empty list at the ``time.monotonic`` deadline."""

    @abstractmethod
    def crash(self, rank: int) -> Lost:
        """Describe the death of a rank whose channel has closed."""

    @abstractmethod
    def stacks(self, ranks: list[int]) -> dict[int, list[str]]:
        """Return the current stack of each of these ranks, as lines of text with the innermost frame first."""

    def send(self, rank: int, message: object) -> None:
        with contextlib.suppress(OSError):  # a dead rank shows when its channel is read
            wire.send(self.channels[rank], message)

    def round(self, requests: Sequence[object], grouping: Grouping, timeout: float) -> Outcome:
        """Send ``requests[rank]`` to each rank, and collect the answers until all are in, a rank dies or time is up.

        Meanwhile, each collective that a rank announces goes to an ``Arbiter``, which decides when the rank may go on.
        """
        arbiter = Arbiter(grouping)
        seen: dict[int, Observation] = {}
        for rank, request in enumerate(requests):
            self.send(rank, request)
        deadline, traced = time.monotonic() + timeout, isinstance(requests[0], wire.Task) and requests[0].traced
        while len(seen) < len(requests):
            ready = self.wait(self.channels, deadline)
            if not ready:
                gave_up = any(each.cuda_context_lost or (each.raised and not traced) for each in seen.values())
                return Outcome(seen, None if gave_up else self._hang(seen, arbiter, timeout), arbiter.traffic())
            for rank in sorted(map(self.channels.index, ready)):
                try:
                    message = wire.receive(self.channels[rank])
                except (EOFError, OSError):
                    return Outcome(seen, self.crash(rank), arbiter.traffic())
                if isinstance(message, Collective):
                    for released in arbiter.announce(rank, message):
                        self.send(released, True)
                else:
                    if message.suite_fault:
                        raise SuiteFault(message.suite_fault, torch.__version__)
                    seen[rank] = message
                    arbiter.finish(rank, bool(message.raised and not message.raised.stranded))
                    if message.raised and not traced:
                        deadline = min(deadline, time.monotonic() + SETUP_GRACE)
                    if message.cuda_context_lost:
                        deadline = min(deadline, time.monotonic() + RUIN_GRACE)
                for stranded in arbiter.stranded():
                    self.send(stranded, False)
        return Outcome(seen, None, arbiter.traffic())

    def _hang(self, seen: dict[int, Observation], arbiter: Arbiter, timeout: float) -> Lost:
        """Describe a time-out: for each rank, whether it finished, raised, waits in a collective or is stuck."""
        ranks = range(len(self.channels))
        stacks = self.stacks([rank for rank in ranks if rank not in seen])
        # Ranks that only wait for another come last: the cause is with those that don't.
        states: dict[str, list[int]] = defaultdict(list)
        for rank in sorted(ranks, key=lambda rank: rank in arbiter.waiting):
            if rank in seen:
                raised = seen[rank].raised
                state = f"raised in {raised.phase}: {raised.summary}" if raised else "finished"
            else:
                doing = f"waiting for the others in {arbiter.waiting[rank]}" if rank in arbiter.waiting else "stuck"
                state = "\n".join([doing, *stacks[rank]])
            states[state].append(rank)
        lines = [f"rank {', '.join(map(str, alike))}: {state}" for state, alike in states.items()]
        return Lost("hang", "a hang", "\n".join([f"a hang: timed out after {timeout:.3g} s", *lines]))


class Host(Protocol):
    """A source of ranks: either this process, which starts them, or a launcher such as ``torchrun``."""

    is_local: bool

    def place(self, world: int, devices: Collection[str], may_assert: bool) -> Placement:
        """Choose where ``world`` ranks run, or raise ``HardwareMissing`` if they cannot run here.

        ``devices`` are the adapter's device types, and ``may_assert`` says whether the case may cause a device assert.
        """

    def open(self, placement: Placement, environment: Mapping[str, str]) -> Pool: ...

    def can_restart(self) -> bool:
        """Return whether ``open`` can supply ranks again after the last pool was closed."""

    def gpu(self, pool: Pool | None) -> contextlib.AbstractContextManager[str]:
        """Reserve a GPU on which the runner may compute while ``pool`` is idle. The context yields its name."""
