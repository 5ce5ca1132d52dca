"""The decorator that registers a check of a loss, and the table of all such checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conformance.engine.finding import Finding
from conformance.engine.subject import Check
from conformance.losses.calls.caller import Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.declaration import Adapter
from conformance.losses.judge.evidence import Evidence

Judge = Callable[[Evidence], Finding | None]


@dataclass(frozen=True, kw_only=True)
class LossCheck(Check):
    families: Callable[[Adapter], Sequence[Family]]
    scenarios: Callable[[Case], Sequence[Scenario]]
    applies: Callable[[Problem, Adapter], bool]
    refusal: Callable[[Adapter], str | None]


CHECKS: dict[str, LossCheck] = {}


def check(
    *,
    edition: int,
    order: int = 0,
    families: Callable[[Adapter], Sequence[Family]] | None = None,
    scenarios: Callable[[Case], Sequence[Scenario]] = lambda case: (),
    applies: Callable[[Problem, Adapter], bool] = lambda problem, adapter: True,
    refusal: Callable[[Adapter], str | None] = lambda adapter: None,
) -> Callable[[Judge], Judge]:
    """Register a function as a check under its own name. It returns its verdict on a test case, or None if it has none.

    Args:
        edition: The release of the suite that added the check, which never changes.
        order: Cases run in increasing order of this, summed over their checks.
        families: Gives the test cases that the check adds. It then judges only those whose ``probe`` is its name.
        scenarios: Gives the scripts of calls that it needs on the ranks, besides the one call that every case has.
        applies: Says whether it judges a case, if it adds none of its own.
        refusal: Says why its cases cannot test a declared loss (``Adapter``), which makes them "unsupported".
    """

    def register(judge: Judge) -> Judge:
        name = judge.__name__
        CHECKS[name] = LossCheck(
            name=name,
            judge=judge,
            edition=edition,
            order=order,
            families=families or (lambda adapter: ()),
            scenarios=scenarios,
            applies=(lambda problem, adapter: problem.probe == name) if families else applies,
            refusal=refusal,
        )
        return judge

    return register


def checks_of(problem: Problem, adapter: Adapter) -> list[LossCheck]:
    return [registered for registered in CHECKS.values() if registered.applies(problem, adapter)]
