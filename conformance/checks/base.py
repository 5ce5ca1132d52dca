"""What a check is: the steps that it needs the ranks to take, and its judgement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from conformance.calls.caller import Scenario
from conformance.cases.case import Case
from conformance.cases.problem import Family, Problem
from conformance.core.declaration import Adapter
from conformance.judge.evidence import Evidence
from conformance.judge.finding import Finding


class Check(ABC):
    name: str
    edition: int  # the edition of the suite that added it, which never changes
    order = 0  # its cases run earlier if this is below 0, and later if above

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        return True

    def families(self, adapter: Adapter) -> Sequence[Family]:
        """Cases made for it."""
        return ()

    def fit(self, problem: Problem, adapter: Adapter) -> None:  # noqa: B027
        """Raises ``Unsupported`` if the problem says nothing of this adapter."""

    def scenarios(self, case: Case) -> Sequence[Scenario]:
        """Beyond the one plain call that every case has."""
        return ()

    @abstractmethod
    def judge(self, evidence: Evidence) -> Finding | None:
        """None if the calls did not get far enough to judge."""


class Probe(Check):
    """A check that applies to its own cases only."""

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        return problem.probe == self.name
