"""What the ranks saw, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

LostKind = Literal["crash", "hang", "device assert"]


@dataclass(frozen=True)
class Raised:
    phase: str  # start, import, setup, forward, backward or teardown
    kind: str
    text: str
    where: str
    traceback: str
    stranded: bool = False  # stopped by the suite, at a collective that could never finish

    @property
    def summary(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind


@dataclass(frozen=True)
class Stray:
    """Something that a GPU would refuse."""

    what: str
    where: str
    origin: str  # the line that put the tensor on the host, if known
    branch: str | None  # a function on the way there that asks which device it is on


@dataclass(frozen=True)
class Sync:
    """A point at which the host would wait for the GPU."""

    what: str
    where: str
    phase: str


@dataclass(frozen=True)
class DeviceUse:
    strays: tuple[Stray, ...] = ()
    syncs: tuple[Sync, ...] = ()


@dataclass(frozen=True)
class Observation:
    payload: Any = None  # what the errand had to tell, even if it then raised
    raised: Raised | None = None
    leak: str | None = None  # global state left changed
    notes: tuple[str, ...] = ()  # the bridges that were used
    ruined: bool = False  # its CUDA context can run nothing more
    suite_fault: str | None = None


@dataclass(frozen=True)
class Lost:
    """Ranks that never answered."""

    kind: LostKind
    cause: str  # the same for every case that is lost in the same way
    message: str


@dataclass(frozen=True)
class Violation:
    cause: str
    message: str
    edition: int = 1  # of the suite, in which the rule was added


@dataclass(frozen=True)
class Collective:
    """What a rank is about to send. It waits for the runner's answer: True to go on, False to stop."""

    group: str
    members: tuple[int, ...]
    signature: tuple[tuple[str, str], ...]  # what all members must have alike, by name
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
    """The collectives of one step. Counts and bytes sent are the busiest rank's, by phase."""

    violations: tuple[Violation, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """One step on all ranks."""

    observations: dict[int, Observation]  # by global rank
    lost: Lost | None = None
    traffic: Traffic = Traffic()

    @property
    def payloads(self) -> dict[int, Any]:
        return {rank: o.payload for rank, o in sorted(self.observations.items()) if o.payload is not None}

    @property
    def errors(self) -> dict[int, Raised]:
        """The exceptions that ranks raised themselves, lowest rank first."""
        return {r: o.raised for r, o in sorted(self.observations.items()) if o.raised and not o.raised.stranded}

    @property
    def stranded(self) -> list[int]:
        return [rank for rank, o in sorted(self.observations.items()) if o.raised and o.raised.stranded]

    @property
    def finished(self) -> bool:
        """Whether every rank returned."""
        return self.lost is None and not any(o.raised for o in self.observations.values())

    @property
    def refused(self) -> bool:
        """Whether the loss raised on every rank."""
        phases = [error.phase for error in self.errors.values()]
        by_all = self.lost is None and len(phases) == len(self.observations)
        return by_all and all(phase in ("forward", "backward") for phase in phases)

    @property
    def ruined(self) -> bool:
        return any(observation.ruined for observation in self.observations.values())

    @property
    def leaks(self) -> dict[int, str]:
        return {rank: o.leak for rank, o in sorted(self.observations.items()) if o.leak}
