"""The HTML report's map of layers by steps, or by a trainer's splits, with a mark for each parameter."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.report import splits
from conformance.report.model import CaseRun
from conformance.report.splits import Mark

_FAR = 100  # times the tolerance
_WIDEST = 24  # marks in a line of a cell


@dataclass(frozen=True)
class Row:
    layer: str
    located: str  # the modules of this layer in which a fault was located
    cells: list[list[Mark]]  # by step, then by parameter


@dataclass(frozen=True)
class Table:
    steps: list[str]
    checks: dict[str, list[Row]]

    @property
    def widest(self) -> int:
        return min(_WIDEST, max(len(row.cells[0]) for rows in self.checks.values() for row in rows))


def table(runs: Sequence[CaseRun]) -> Table | None:
    """Map each check's errors. Return None if no case has errors by parameter."""
    steps: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)  # a split has the worst of its cases
    for run in runs:
        for check, shares in (({"gradient": run.step.parameters} if run.step else {}) | (run.layers or {})).items():
            worst = steps[splits.name(run.step) if run.step else run.case].setdefault(check, {})
            worst |= {name: max(share, worst.get(name, 0)) for name, share in shares.items()}
    checks = {}
    for check in dict.fromkeys(check for layers in steps.values() for check, shares in layers.items() if shares):
        by_layer = defaultdict(list)
        for name in dict.fromkeys(name for layers in steps.values() for name in layers.get(check, ())):
            by_layer[_layer(name)].append(name)
        results = (result for run in runs for result in run.results if result.check == check)
        modules = sorted({result.module for result in results if result.module})
        checks[check] = [
            Row(
                layer,
                ", ".join(module for module in modules if f"{module}.".startswith(f"{layer}.")),
                [[_mark(name, layers.get(check, {}).get(name)) for name in names] for layers in steps.values()],
            )
            for layer, names in by_layer.items()
        ]
    return Table(list(steps), checks) if checks else None


def _layer(parameter: str) -> str:
    """Return a parameter's name up to its first number, as in "layers.2", or else its module."""
    numbered = re.match(r"([^.]+\.)*?\d+(?=\.)", parameter)
    return numbered[0] if numbered else parameter.rpartition(".")[0] or parameter


def _mark(name: str, share: float | None) -> Mark:
    if share is None:
        return Mark("unjudged", f"{name}: not judged")
    return Mark("right" if share <= 1 else "wrong" if share <= _FAR else "far", f"{name}: {share:.2g} x the tolerance")
