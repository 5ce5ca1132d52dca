"""What a comparison is asked to do. This does not import torch."""

import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from conformance.core import severities
from conformance.core.errors import UsageError

DEFAULT_STEPS = 5
DEFAULT_TIMEOUT = 600.0
DEVICES = ("auto", "cpu")
ALTERED_WEIGHTS = (
    "The commands run on altered weights and gradients, so any checkpoint that they write is unfit for use. "
    "Have them write to $XENT_RUN_DIR, a new folder for each run, and put them in single quotes."
)


@dataclass(frozen=True)
class Request:
    steps: int | None = None  # None: a recording's own number, or else the default
    logged: tuple[re.Pattern[str], ...] = ()
    timeout: float = DEFAULT_TIMEOUT
    fail_on: frozenset[str] = frozenset(severities.SEVERITIES)
    on_cpu: bool = False

    @classmethod
    def parse(
        cls,
        steps: int | None = None,
        logged: str | Iterable[str] = (),
        timeout: float = DEFAULT_TIMEOUT,
        fail_on: str | Iterable[str] | None = None,
        device: str = "auto",
    ) -> Self:
        if device not in DEVICES:
            raise UsageError(f"the device must be cpu, or auto to leave it to the commands, got {device!r}")
        if steps is not None and (type(steps) is not int or steps < 1):
            raise UsageError(f"the number of steps must be a whole number of 1 or more, got {steps!r}")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"the timeout must be a positive number of seconds, got {timeout!r}")
        patterns = tuple(map(_pattern, [logged] if isinstance(logged, str | re.Pattern) else logged))
        return cls(steps, patterns, timeout, severities.parse("all" if fail_on is None else fail_on), device == "cpu")

    def command_line(self, reference: str, candidate: str) -> str:
        words = ["conformance", "parity", reference, candidate, *(["--steps", str(self.steps)] if self.steps else [])]
        words += ["--device", "cpu"] if self.on_cpu else []
        return shlex.join(words + [f"--logged={pattern.pattern}" for pattern in self.logged])


def checked_command(command: object, role: str) -> str:
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        raise UsageError(f'the {role} must be a line for the shell, such as "python train.py", not {command!r}')
    return command


def _pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(getattr(text, "pattern", text), re.MULTILINE)
    except re.error as error:
        raise UsageError(f"--logged {text} is not a regular expression: {error}") from None
    if pattern.groups != 1:
        raise UsageError(f"--logged {text} has {pattern.groups} groups. It needs one, around the number: 'loss (\\S+)'")
    return pattern
