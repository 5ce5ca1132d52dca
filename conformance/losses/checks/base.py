"""The base classes of checks. A check names the scenarios that the ranks must run, and judges their outcomes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from conformance.core.declaration import Adapter
from conformance.engine.finding import Finding
from conformance.losses.calls.caller import Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.judge.evidence import Evidence


class Check(ABC):
    """One property of a loss, judged on every case to which it applies."""

    name: str
    edition: int  # the edition of the suite that added it, which never changes
    order = 0  # cases run in increasing order of this, summed over their checks

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        return True

    def families(self, adapter: Adapter) -> Sequence[Family]:
        """Return the families of problems that this check adds to a run."""
        return ()

    def fit(self, problem: Problem, adapter: Adapter) -> None:  # noqa: B027
        """Raise ``Unsupported`` if this problem cannot test this adapter."""

    def scenarios(self, case: Case) -> Sequence[Scenario]:
        """Return the scenarios that this check needs besides ``ONCE``, the plain call that every case runs."""
        return ()

    @abstractmethod
    def judge(self, evidence: Evidence) -> Finding | None:
        """Return the finding for one case, or None if the calls did not get far enough to judge."""


class Probe(Check):
    """A check that applies only to problems whose ``probe`` is its name, which are those of its own families."""

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        return problem.probe == self.name
