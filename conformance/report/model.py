"""A run's results."""

from dataclasses import dataclass, field
from typing import Any, Literal

from conformance.core.severities import Severity

Status = Literal["passed", "failed", "unsupported", "skipped", "xfailed", "xpassed"]
JUDGED: tuple[Status, ...] = ("passed", "failed", "xfailed", "xpassed")
CORE_CHECKS = ("completes", "loss", "gradient", "non_mutation", "agreement")
KINDS = ("value", "non_finite", "exception", "crash", "hang", "other")
GIVEN_UP = "given up on"  # the cause of results that were skipped after repeated hangs or crashes


@dataclass(frozen=True)
class Explanation:
    """A likely cause. ``cause`` groups failures, and ``fact``, if given, says the same with one case's numbers."""

    cause: str
    fact: str = ""
    advice: str = ""
    is_vague: bool = False  # whether it only describes the error, so that any cause which explains it comes first

    @property
    def line(self) -> str:
        return f"likely cause: {'; '.join(filter(None, (self.fact or self.cause, self.advice)))}"


@dataclass(frozen=True)
class Diagnosis:
    """What one case says of the possible causes of its failure. The first that fits is named until the run is over."""

    symptom: str  # the failure's `cause` if none is named
    fitting: tuple[Explanation, ...]
    refuted: tuple[str, ...]


@dataclass(frozen=True)
class Result:
    """One check of one implementation on one case."""

    implementation: str
    case: str
    world_size: int  # of the group that the loss was given
    check: str
    status: Status
    message: str = ""
    backend: str | None = None  # None if the case did not run
    device: str | None = None
    cause: str | None = None  # shared by failures that are likely one fault
    share: float | None = None  # the largest error divided by its tolerance; above 1 fails
    worst: dict[str, Any] | None = None  # of a numeric failure: tensor, rank, index, got, expected, bound
    edition: int = 1  # the suite's edition that added the case, the check or the broken rule
    newer: bool = False  # whether that edition is newer than the baseline's, so that the result does not gate
    severity: Severity | None = None  # of a failure
    kinds: tuple[str, ...] = ()  # of a failure: what it was, among KINDS, which a baseline's entry must all excuse
    tolerated: bool = False  # whether it failed with a severity that --fail-on leaves out, and so does not gate
    diagnosis: Diagnosis | None = field(default=None, repr=False, compare=False)  # only until the run is over


@dataclass(frozen=True)
class HostSync:
    """A source line at which the host would wait for a GPU."""

    what: str
    where: str
    phase: str
    count: int


@dataclass(frozen=True)
class StepErrors:
    """How a trainer's case was split, and how wrong each parameter's gradient was."""

    mesh: dict[str, int]
    micro_batches: int
    batch: str  # the last part of the case's id
    parameters: dict[str, float]  # the largest error over its tolerance; empty if the gradients were not judged


@dataclass(frozen=True, kw_only=True)
class CaseRun:
    """The results of all checks of one implementation on one case."""

    implementation: str
    case: str
    ranks: int  # the number started, which exceeds the loss's world size if it runs on subgroups
    dtype: str = ""
    scale: float = 1.0  # of a loss's logits
    traits: tuple[str, ...] = ()
    replay: str = ""  # the command that runs this case again
    collectives: dict[str, dict[str, int]] | None = None  # count and bytes, each by phase
    notes: tuple[str, ...] = ()
    results: tuple[Result, ...]
    host_syncs: tuple[HostSync, ...] | None = None  # None where the call was not watched
    features: tuple[str, ...] = ()  # the features in the adapter's `supports` that the case used
    undeclared: tuple[str, ...] = ()  # features that the case needs and the adapter does not declare
    step: StepErrors | None = None  # for a trainer

    @property
    def failures(self) -> list[Result]:
        """The results that make the run fail."""
        return [result for result in self.results if result.status in ("failed", "xpassed") and not result.tolerated]

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    @property
    def excuse(self) -> Result | None:
        """Return the result that explains why a case with no failure is not a pass: an excused failure, or no run.

        Returns None for a plain pass.
        """
        known = [result for result in self.results if result.status == "xfailed" or result.tolerated]
        return known[0] if known else None if self.results[0].status in JUDGED else self.results[0]


@dataclass(repr=False)
class Results:
    """Everything that a run found. ``Report`` adds the output formats."""

    environment: dict[str, Any] = field(default_factory=dict)
    runs: list[CaseRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why something asked for was not checked
    complete: bool = False
    left_out: list[str] = field(default_factory=list)  # what was deliberately not run, as by -k or the level
    baseline_changes: list[str] = field(default_factory=list)  # what --update-baseline changed
    readings: list[str] = field(default_factory=list)  # what each plain function was taken to compute

    @property
    def results(self) -> list[Result]:
        return [result for run in self.runs for result in run.results]

    @property
    def failures(self) -> list[Result]:
        """The results that make the run fail."""
        return [result for run in self.runs for result in run.failures]

    @property
    def tolerated(self) -> list[Result]:
        """The failures whose severity ``fail_on`` leaves out."""
        return [result for result in self.results if result.tolerated]

    @property
    def implementations(self) -> list[str]:
        return list(dict.fromkeys(run.implementation for run in self.runs))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(f"{run.implementation}: {note}" for run in self.runs for note in run.notes))

    @property
    def exit_code(self) -> int:
        """Return 0 if everything conforms, 1 if a check failed, and otherwise 2 if something could not run."""
        return 1 if self.failures else 2 if self.problems or not self.complete or not self.runs else 0

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def __bool__(self) -> bool:
        """Return ``ok``, so that ``assert conformance.check(...)`` fails when the run does."""
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {len(self.results)} results, {len(self.failures)} failed, exit code {self.exit_code}>"
