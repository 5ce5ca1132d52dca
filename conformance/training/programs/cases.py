"""A program's splits, as the engine's problems and cases."""

from collections.abc import Mapping
from dataclasses import dataclass

from conformance.core.ids import CaseId
from conformance.engine.problems import BaseCase, BaseProblem
from conformance.training.programs.declaration import CASE_PREFIX, ROWS, Split


@dataclass(frozen=True)
class SplitProblem(BaseProblem):
    @property
    def id(self) -> CaseId:
        return CaseId(CASE_PREFIX, self.grouping, self.dtype, self.name)

    @property
    def traits(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class SplitCase(BaseCase[SplitProblem]):
    split: Split

    @property
    def token_count(self) -> int:
        return ROWS  # at least; the program cuts its own rows

    @property
    def mesh(self) -> Mapping[str, int]:
        return {}
