"""A run's results."""

from dataclasses import dataclass, field
from typing import Any, Literal

from conformance.core.severities import Severity

Status = Literal["passed", "failed", "unsupported", "skipped", "xfailed", "xpassed"]
JUDGED: tuple[Status, ...] = ("passed", "failed", "xfailed", "xpassed")
CORE_CHECKS = ("completes", "loss", "gradient", "update", "non_mutation", "agreement")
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
    """The verdict of one check on one case of one implementation."""

    implementation: str  # its name in reports
    case: str  # the case's id, such as "vocab-w2-fp32-classic"
    world_size: int  # the size of the process group that it was given
    check: str  # the check's name, such as "gradient"
    status: Status  # "passed", "failed", "unsupported" or "skipped"; with a baseline, also "xfailed" or "xpassed"
    message: str = ""  # what went wrong, or why the case did not run
    backend: str | None = None  # such as "nccl"; None if the case did not run
    device: str | None = None  # "cpu" or "cuda"; None if the case did not run
    cause: str | None = None  # a short text, the same for failures that are likely one fault
    share: float | None = None  # the largest error divided by its tolerance, so above 1 fails
    worst: dict[str, Any] | None = None  # the worst wrong element: its tensor, rank, index, got, expected and bound
    edition: int = 1  # the edition of the suite that added the case, the check or the broken rule
    newer: bool = False  # whether that edition is newer than the baseline's, so that a failure does not gate
    severity: Severity | None = None  # of a failure: "wrong", "refuses", "side_effect", "unguarded" or "imprecise"
    kinds: tuple[str, ...] = ()  # of a failure: any of "value", "non_finite", "exception", "crash", "hang" and "other"
    tolerated: bool = False  # whether it failed with a severity that `fail_on` leaves out, and so does not gate
    diagnosis: Diagnosis | None = field(default=None, repr=False, compare=False)  # internal: the causes that fit it
    module: str | None = None  # where a fault of training was located, by the model's own name, such as "layers.2.mlp"


@dataclass(frozen=True)
class HostSync:
    """A source line at which the host would wait for a GPU."""

    what: str
    where: str
    phase: str
    count: int


@dataclass(frozen=True)
class StepErrors:
    """How a trainer's case was split, what of it was judged, and how wrong each parameter's gradient was."""

    mesh: dict[str, int]
    micro_batches: int
    batch: str  # the last part of the case's id
    parameters: dict[str, float]  # the largest error over its tolerance; empty if the gradients were not judged
    steps: int = 0  # of its optimizers
    scope: dict[str, str] = field(default_factory=dict)  # for "gradients", "updates" and "clipping": "", or why not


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
    layers: dict[str, dict[str, float]] | None = None  # of training: by check, each parameter's error / tolerance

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

    environment: dict[str, Any] = field(default_factory=dict)  # the versions, hardware, level and seed
    runs: list[CaseRun] = field(default_factory=list)  # each case's results, with what the JSON has under "cases"
    problems: list[str] = field(default_factory=list)  # why something that was asked for was not checked
    complete: bool = False  # whether the run reached its end
    left_out: list[str] = field(default_factory=list)  # what was not run on purpose, as by `k` or the level
    baseline_changes: list[str] = field(default_factory=list)  # what `update_baseline` changed
    readings: list[str] = field(default_factory=list)  # what a plain function was taken for, or what was compared

    @property
    def results(self) -> list[Result]:
        """The result of every check on every case."""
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
        """The names of the losses and trainers that were checked."""
        return list(dict.fromkeys(run.implementation for run in self.runs))

    @property
    def notes(self) -> list[str]:
        """Remarks that fail nothing, such as what stood in for a GPU's feature."""
        return list(dict.fromkeys(f"{run.implementation}: {note}" for run in self.runs for note in run.notes))

    @property
    def exit_code(self) -> int:
        """0 if everything conforms, 1 if a check failed, and otherwise 2 if something could not run."""
        return 1 if self.failures else 2 if self.problems or not self.complete or not self.runs else 0

    @property
    def ok(self) -> bool:
        """Whether the exit code is 0. ``bool(report)`` is the same."""
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.ok  # so that `assert conformance.check(...)` fails when the run does

    def __repr__(self) -> str:
        return f"<Report: {len(self.results)} results, {len(self.failures)} failed, exit code {self.exit_code}>"
