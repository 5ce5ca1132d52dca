"""A run's results."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

CORE_CHECKS = ("completes", "loss", "gradient", "non_mutation", "agreement")
OTHER_CHECKS = ("collectives", "reuse", "bad_target")
STATUSES = ("passed", "failed", "unsupported", "skipped", "xfailed", "xpassed")
JUDGED = ("passed", "failed", "xfailed", "xpassed")


@dataclass(frozen=True)
class Result:
    """One check of one implementation on one case."""

    implementation: str
    case: str
    world_size: int  # of the group that the loss was given
    check: str
    status: str
    message: str = ""
    backend: str | None = None  # None if the case did not run
    device: str | None = None
    cause: str | None = None  # shared by failures that are likely one fault
    share: float | None = None  # the largest error over its bound
    worst: dict[str, Any] | None = None  # of a numeric failure: tensor, rank, index, got, expected, bound


@dataclass(frozen=True)
class CaseRun:
    """One implementation on one case."""

    implementation: str
    case: str
    ranks: int  # started, which is more than the world size for a subgroup
    dtype: str
    scale: float
    traits: tuple[str, ...]
    replay: str
    collectives: dict[str, dict[str, int]] | None  # count and bytes, each by phase
    notes: tuple[str, ...]
    results: tuple[Result, ...]

    @property
    def failed(self) -> bool:
        return any(result.status in ("failed", "xpassed") for result in self.results)


@dataclass(repr=False)
class Report:
    environment: dict[str, Any] = field(default_factory=dict)
    runs: list[CaseRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why something asked for was not checked
    complete: bool = False

    @property
    def results(self) -> list[Result]:
        return [result for run in self.runs for result in run.results]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status in ("failed", "xpassed")]

    @property
    def implementations(self) -> list[str]:
        return list(dict.fromkeys(run.implementation for run in self.runs))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(f"{run.implementation}: {note}" for run in self.runs for note in run.notes))

    @property
    def exit_code(self) -> int:
        """0 if everything conforms, 1 if a check failed, and otherwise 2 if something could not run."""
        return 1 if self.failures else 2 if self.problems or not self.complete or not self.runs else 0

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def __bool__(self) -> bool:
        """So that ``assert conformance.check(...)`` is no false pass."""
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {len(self.results)} results, {len(self.failures)} failed, exit code {self.exit_code}>"

    def __str__(self) -> str:
        from conformance.report import terminal

        return terminal.as_text(self)

    def to_dict(self) -> dict[str, Any]:
        from conformance.report import json_format

        return json_format.to_dict(self)

    def write_json(self, path: str | os.PathLike[str]) -> None:
        from conformance.report import files, json_format

        files.write(path, json_format.dumps(self))
