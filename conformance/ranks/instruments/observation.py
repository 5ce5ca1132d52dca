"""What the ranks report to the runner, the suite's main process, about a task: one function that every rank calls."""

from dataclasses import dataclass, field
from typing import Any, Literal

LostKind = Literal["crash", "hang", "device assert"]
IN_THE_STEP = "the step"  # the phase of a trainer, whose forward and backward the suite does not tell apart


@dataclass(frozen=True)
class Raised:
    """An exception on a rank. ``kind`` is its class's name, and ``where`` the "file:line" that raised it."""

    phase: str  # start, import, setup, forward, backward or teardown
    kind: str
    text: str
    where: str
    traceback: str
    stranded: bool = False  # stopped by the suite, at a collective that could never finish

    @property
    def summary(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind

    @property
    def is_deliberate(self) -> bool:
        """Whether the code meant to refuse its input, with a ``raise`` or an ``assert``, as opposed to breaking."""
        statement = self.traceback.rpartition("\n")[2].partition(": ")[2]
        is_a_guard = self.kind in ("ValueError", "AssertionError", "RuntimeError", "TypeError")
        return self.kind == "NotImplementedError" or (is_a_guard and statement.startswith(("raise ", "assert ")))


@dataclass(frozen=True)
class DeviceFault:
    """A device error: an operation that would raise on a GPU, such as mixing a host tensor with a GPU tensor."""

    what: str
    where: str
    origin: str  # the line that put the tensor on the host, if known
    branch: str | None  # a function on the stack whose test of the device decided that it happens, if any


@dataclass(frozen=True)
class Sync:
    """A point at which the host would wait for the GPU."""

    what: str
    where: str
    phase: str


@dataclass(frozen=True)
class DeviceUse:
    """The device errors and host syncs that a ``DeviceWatch`` recorded."""

    device_faults: tuple[DeviceFault, ...] = ()
    syncs: tuple[Sync, ...] = ()


@dataclass(frozen=True)
class Observation:
    """One rank's result of one task, and anything that went wrong in it."""

    payload: Any = None  # the task's result, or its log so far if it raised
    raised: Raised | None = None
    leak: str | None = None  # global state left changed
    notes: tuple[str, ...] = ()  # for the report: what was emulated, such as collectives that gloo lacks
    cuda_context_lost: bool = False  # whether the rank's CUDA context is unusable, as after a device assert
    suite_fault: str | None = None


@dataclass(frozen=True)
class Lost:
    """A crash, hang or device assert that kept ranks from answering."""

    kind: LostKind
    cause: str  # the same for every case that is lost in the same way
    message: str


@dataclass(frozen=True)
class Violation:
    """A broken rule about collectives. ``cause`` is the short form that groups failures, and baselines store it."""

    cause: str
    message: str
    edition: int = 1  # of the suite, in which the rule was added
    is_refused: bool = False  # whether NCCL would raise, and not hang or give wrong numbers


@dataclass(frozen=True)
class Collective:
    """A collective that a rank is about to issue. The rank waits for the runner's True (go on) or False (stop)."""

    group: str
    members: tuple[int, ...]
    signature: tuple[tuple[str, str], ...]  # (name, value) pairs that must be equal on all members
    bytes: int
    phase: str
    where: str
    violation: Violation | None  # of NCCL's rules; its message ends a sentence about this collective
    paired: bool  # a send or a receive, which the other members have no part in

    def __str__(self) -> str:
        (_, op), *rest = self.signature
        return f"{op}({', '.join(f'{name} {value}' for name, value in rest)}) at {self.where}"


@dataclass(frozen=True)
class Traffic:
    """The collectives of one task. ``counts`` and ``bytes`` are by phase, and the largest of any rank."""

    violations: tuple[Violation, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """The result of one task on all ranks."""

    observations: dict[int, Observation]  # by global rank
    lost: Lost | None = None
    traffic: Traffic = Traffic()

    @property
    def payloads(self) -> dict[int, Any]:
        """Each rank's result, by global rank, without the ranks that have none."""
        return {rank: o.payload for rank, o in sorted(self.observations.items()) if o.payload is not None}

    @property
    def errors(self) -> dict[int, Raised]:
        """The exceptions that ranks raised themselves, lowest rank first."""
        return {r: o.raised for r, o in sorted(self.observations.items()) if o.raised and not o.raised.stranded}

    @property
    def stranded(self) -> list[int]:
        """The ranks that the suite stopped at a collective that could never finish."""
        return [rank for rank, o in sorted(self.observations.items()) if o.raised and o.raised.stranded]

    @property
    def finished(self) -> bool:
        """Whether every rank returned."""
        return self.lost is None and not any(o.raised for o in self.observations.values())

    @property
    def refused(self) -> bool:
        """Whether the loss raised on every rank, in forward or backward."""
        phases = [error.phase for error in self.errors.values()]
        by_all = self.lost is None and len(phases) == len(self.observations)
        return by_all and all(phase in ("forward", "backward", IN_THE_STEP) for phase in phases)

    @property
    def cuda_context_lost(self) -> bool:
        return any(observation.cuda_context_lost for observation in self.observations.values())

    @property
    def leaks(self) -> dict[int, str]:
        return {rank: o.leak for rank, o in sorted(self.observations.items()) if o.leak}
