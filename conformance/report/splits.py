"""The HTML report's table of a trainer's results by split, that is, by device mesh and number of micro-batches."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.report.model import JUDGED, CaseRun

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
    """A trainer's results: a row for each mesh and number of micro-batches, a column for each batch and parameter."""

    batches: list[str]
    parameters: list[str]  # with * for a layer's number, so that all layers share a column
    rows: dict[str, list[Mark]]  # by split: the batches' marks, then the parameters'


def table(runs: Sequence[CaseRun]) -> Table | None:
    """Tabulate one implementation's results. Return None if it is a loss, and not a training step."""
    by_batch: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    by_parameter: dict[str, dict[str, list[tuple[float, str]]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if step := run.step:
            mesh = " x ".join(f"{dim} {size}" for dim, size in step.mesh.items() if size > 1) or "one rank"
            split = mesh + (f", {step.micro_batches} micro-batches" if step.micro_batches > 1 else "")
            judged = [(r.status, f"{r.check} {r.status} in {run.case}") for r in run.results if r.status in JUDGED]
            by_batch[split][step.batch] += judged
            for name, ratio in step.parameters.items():
                by_parameter[split][re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append((ratio, run.case))
    if not by_batch:
        return None
    batches, parameters = (
        list(dict.fromkeys(key for row in each.values() for key in row)) for each in (by_batch, by_parameter)
    )
    rows = {
        split: [*(_gravest(row[key]) for key in batches), *(_largest(by_parameter[split][key]) for key in parameters)]
        for split, row in by_batch.items()
    }
    return Table(batches, parameters, rows)


def _gravest(results: list[tuple[str, str]]) -> Mark:
    """Return the table cell for the worst of these (status, description) pairs, or an empty cell if there are none."""
    return Mark(*min(results, key=lambda result: _GRAVEST_FIRST.index(result[0]), default=()))


def _largest(errors: list[tuple[float, str]]) -> Mark:
    """Return the table cell for the largest of these (error / tolerance, case id) pairs. It fails above 1."""
    if not errors:
        return Mark()
    ratio, case = max(errors)
    return Mark("passed" if ratio <= 1 else "failed", f"{ratio:.3g} x the tolerance in {case}")
