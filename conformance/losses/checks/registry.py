"""The decorator that registers a check of a loss, and the table of all such checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.engine.finding import Finding
from conformance.engine.subject import Check
from conformance.losses.calls.caller import Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.declaration import Adapter
from conformance.losses.judge.evidence import Evidence

Judge = Callable[[Evidence], Finding | None]


@dataclass(frozen=True)
class LossCheck(Check):
    # The test cases that the check adds. If it has any, it judges only those whose `probe` is its name.
    families: Callable[[Adapter], Sequence[Family]] | None = None
    # The scripts of calls that it needs on the ranks, besides the one call that every case has.
    scenarios: Callable[[Case], Sequence[Scenario]] = lambda case: ()
    applies: Callable[[Problem, Adapter], bool] = lambda problem, adapter: True
    # Why its cases cannot test a declared loss, which makes them "unsupported"; None if they can.
    refusal: Callable[[Adapter], str | None] = lambda adapter: None


CHECKS: dict[str, LossCheck] = {}


def check(*, edition: int, **fields: Any) -> Callable[[Judge], Judge]:
    """Register a function as a check under its own name. It returns its verdict on a test case, or None if it has none.

    ``edition`` is the release of the suite that added the check, and ``fields`` are those of ``LossCheck``.
    """

    def register(judge: Judge) -> Judge:
        CHECKS[judge.__name__] = LossCheck(judge.__name__, judge, edition, **fields)
        return judge

    return register


def checks_of(problem: Problem, adapter: Adapter) -> list[LossCheck]:
    possible = [entry for entry in CHECKS.values() if entry.families is None or entry.name == problem.probe]
    return [entry for entry in possible if entry.applies(problem, adapter)]


def probes(adapter: Adapter) -> list[Family]:
    """Return the families of test cases that the checks add for this loss."""
    return [family for entry in CHECKS.values() if entry.families for family in entry.families(adapter)]
