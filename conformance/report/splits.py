"""A trainer's results by split, that is, by device mesh and number of micro-batches, and what of it was judged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.core.wording import listing
from conformance.report.model import JUDGED, CaseRun, StepErrors

_ASPECTS = ("gradients", "updates", "clipping")
_GRAVEST_FIRST = ("failed", "xpassed", "xfailed", "passed")
_MARKS = {"failed": "✗", "xpassed": "!", "xfailed": "✗", "passed": "✓"}


@dataclass(frozen=True)
class Mark:
    """One cell of the table of a trainer's results: a status, and a ``title`` that gives the details."""

    status: str = ""  # decides the cell's colour; empty if nothing was judged
    title: str = ""

    @property
    def text(self) -> str:
        return _MARKS.get(self.status, "")


@dataclass(frozen=True)
class Table:
    """A trainer's results: a row for each mesh and number of micro-batches, and a column for each batch."""

    batches: list[str]
    rows: dict[str, list[Mark]]


def name(step: StepErrors) -> str:
    mesh = " x ".join(f"{dim} {size}" for dim, size in step.mesh.items() if size > 1) or "one rank"
    return mesh + (f", {step.micro_batches} micro-batches" if step.micro_batches > 1 else "")


def table(runs: Sequence[CaseRun]) -> Table | None:
    """Tabulate one implementation's results. Return None if it is a loss, and not a training step."""
    by_batch: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if step := run.step:
            judged = [(r.status, f"{r.check} {r.status} in {run.case}") for r in run.results if r.status in JUDGED]
            by_batch[name(step)][step.batch] += judged
    batches = list(dict.fromkeys(batch for row in by_batch.values() for batch in row))
    rows = {split: [_gravest(row[batch]) for batch in batches] for split, row in by_batch.items()}
    return Table(batches, rows) if rows else None


def scopes(runs: Sequence[CaseRun]) -> list[str]:
    """Say, for the verdict, what of each trainer was judged, and what was not and why."""
    by_trainer, alike = defaultdict(list), defaultdict(list)
    for run in runs:
        if run.step:
            by_trainer[run.implementation].append(run.step)
    for trainer, steps in by_trainer.items():
        alike[_scope(steps)].append(trainer)
    return [f"{listing(trainers)}: {words}" for words, trainers in alike.items() if words]


def _scope(steps: list[StepErrors]) -> str:
    reasons = {aspect: [step.scope[aspect] for step in steps if aspect in step.scope] for aspect in _ASPECTS}
    judged = [aspect for aspect, why in reasons.items() if "" in why]
    if not judged:
        return ""
    others = [f"{aspect} ({why[-1]})" if why else aspect for aspect, why in reasons.items() if aspect not in judged]
    count = max(step.steps for step in steps) or 1
    *firsts, last = judged
    line = f"judged the {', '.join(firsts)}{' and ' * bool(firsts)}{last} of {count} step{'s' * (count > 1)}"
    return f"{line}, and not the {' or the '.join(others)}" if others else line


def _gravest(results: list[tuple[str, str]]) -> Mark:
    """Return the table cell for the worst of these (status, description) pairs, or an empty cell if there are none."""
    return Mark(*min(results, key=lambda result: _GRAVEST_FIRST.index(result[0]), default=()))
