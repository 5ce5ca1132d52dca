"""What a run is asked to do, whether by the command, pytest or Python."""

import math
import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from conformance.core import severities
from conformance.core.errors import UsageError, suggest
from conformance.core.selection import compile_expression

# The version of the set of cases and checks. It goes up with each release that adds any; see docs/reference/gating.md.
EDITION = 4
LEVELS = ("quick", "standard", "full")
BACKENDS = ("auto", "nccl", "gloo", "ucc")
DEVICES = ("auto", "cpu", "cuda")
MAX_WORLD_SIZE = 64
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Settings:
    level: str = "standard"
    world_sizes: tuple[int, ...] | None = None  # None: the level's own
    backend: str = "auto"
    select: str | None = None
    exit_first: bool = False
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    logits: str | None = None
    strict: bool = False
    device: str = "auto"
    require_gpus: int = 0
    baseline: str | None = None
    update_baseline: bool = False
    fail_on: frozenset[str] = frozenset(severities.SEVERITIES)  # the severities that make the run fail
    replaying: bool = False  # whether one case is run by its id, so that no gradient need be judged
    change: str | None = None  # changes to the replayed case, as JSON

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Build the settings from values as users give them, such as ``world_sizes="1,2"``. None means the default."""
        values = {name: value for name, value in given.items() if value is not None}
        parsers: dict[str, Any] = {"world_sizes": _world_sizes, "fail_on": severities.parse}
        for name, parser in (parsers | {"logits": os.fspath, "baseline": os.fspath}).items():
            if name in values:
                values[name] = parser(values[name])
        return cls(**values)

    def __post_init__(self) -> None:
        for name, choices in (("level", LEVELS), ("backend", BACKENDS), ("device", DEVICES)):
            value = getattr(self, name)
            if value not in choices:
                raise UsageError(f"unknown {name} {value!r}{suggest(value, choices)}")
        if self.world_sizes == ():
            raise UsageError("no world size was given")
        for size in self.world_sizes or ():
            if type(size) is not int or not 1 <= size <= MAX_WORLD_SIZE:
                raise UsageError(f"a world size must be between 1 and {MAX_WORLD_SIZE}, got {size!r}")
        if type(self.seed) is not int or self.seed < 0:
            raise UsageError(f"the seed must be a whole number of 0 or more, got {self.seed!r}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise UsageError(f"the timeout must be a positive number of seconds, got {self.timeout!r}")
        if type(self.require_gpus) is not int or self.require_gpus < 0:
            raise UsageError(f"the number of GPUs required must be 0 or more, got {self.require_gpus!r}")
        if self.device == "cpu" and (self.backend == "nccl" or self.require_gpus):
            raise UsageError("the device cpu cannot be combined with the nccl back end or with required GPUs")
        if self.update_baseline and self.baseline is None:
            raise UsageError("--update-baseline needs --baseline FILE")
        if self.update_baseline and self.exit_first:
            raise UsageError("--update-baseline needs every result, so it cannot go with -x")
        if self.select is not None:
            compile_expression(self.select)
        if self.logits is not None and not os.path.isfile(self.logits):
            why = "is not a file" if os.path.exists(self.logits) else "does not exist"
            raise UsageError(f"the logits file {self.logits} {why}")

    def replay_command(self, implementation: str, case_id: str, with_logits: bool) -> str:
        """Return the shell command that runs one case of an implementation again, as this run does."""
        words = ["conformance", "replay", implementation, case_id]
        words += ["--seed", str(self.seed)] if self.seed else []
        words += ["--change", self.change] if self.change else []
        return shlex.join(words + self.replay_flags(with_logits))

    def replay_flags(self, with_logits: bool) -> list[str]:
        """Return the flags, except the seed, with which ``conformance replay`` runs a case as this run does."""
        words = ["--backend", self.backend] if self.backend != "auto" else []
        words += ["--device", self.device] if self.device != "auto" else []
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout != DEFAULT_TIMEOUT else []
        words += ["--logits", str(self.logits)] if with_logits else []
        return words + (["--strict"] if self.strict else [])

    @property
    def worlds(self) -> tuple[int, ...]:
        """The world sizes to run: those that were given, or else the level's defaults."""
        return self.world_sizes or ((1, 2, 3, 4, 8) if self.level == "full" else (1, 2, 3, 4))


def _world_sizes(given: str | int | Iterable[int]) -> tuple[int, ...]:
    """Turn ``"1,2,4"``, ``4`` or ``[1, 2, 4]`` into a tuple without repeats."""
    if isinstance(given, str):
        try:
            given = [int(word) for word in given.replace(",", " ").split()]
        except ValueError:
            raise UsageError(f"world sizes are whole numbers with commas, such as 1,2,4; got {given!r}") from None
    return tuple(dict.fromkeys(given)) if isinstance(given, Iterable) else (given,)
