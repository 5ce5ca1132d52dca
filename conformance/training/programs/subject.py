"""A framework's own program, as the engine sees it."""

from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any, ClassVar

from conformance.core.errors import UsageError
from conformance.core.ids import Grouping
from conformance.core.settings import LEVELS, Settings
from conformance.engine.observer import Observer
from conformance.engine.problems import BaseFamily, Failure, Unsupported
from conformance.engine.subject import Check, Subject
from conformance.training.programs.cases import SplitCase, SplitProblem
from conformance.training.programs.declaration import CASE_PREFIX, ROWS, Program
from conformance.training.programs.examiner import CHECKS, ProgramExaminer

_EDITION = 4


class ProgramSubject(Subject[Program, SplitProblem, SplitCase]):
    declaration_type = Program
    checks: ClassVar = {name: Check(name, itemgetter(name), _EDITION) for name in CHECKS}
    first_edition = _EDITION

    @classmethod
    def case_words(cls) -> set[str]:
        return {CASE_PREFIX}

    def families(self, grouping: Grouping, logits: str | None) -> Iterable[BaseFamily[SplitProblem]]:
        for split in self.declaration.splits:
            if grouping == Grouping(split.ranks, split.ranks):
                dtypes = {level: [split.dtype] * (LEVELS.index(level) >= LEVELS.index(split.level)) for level in LEVELS}
                yield BaseFamily(SplitProblem(split.name, edition=_EDITION), dtypes)

    def widest_declarations(self) -> list[Program]:
        return [self.declaration]

    def fit(self, problem: SplitProblem) -> SplitCase:
        for split in self.declaration.splits:
            if (split.name, split.ranks, split.dtype) == (problem.name, problem.grouping.size, problem.dtype):
                return SplitCase(problem, split)
        raise Unsupported("it has no such split")

    def examiner(self, observer: Observer, settings: Settings) -> ProgramExaminer:
        return ProgramExaminer(self.implementation, observer, settings)

    def required_checks(self, replaying: bool, recorded: Collection[str]) -> tuple[str, ...]:
        return "gradient", "update"

    def shrink(self, problem: SplitProblem, still_fails: Callable[[SplitProblem], bool]) -> None:
        """A split has no smaller form."""

    def describe_sizes(self, case: SplitCase) -> str:
        return f"{ROWS} rows"

    def describe_input(self, case: SplitCase, seed: int) -> dict[str, Any]:
        return {"flags": case.split.all_flags, "micro_batches": case.split.micro_batches}

    def standalone_test(self, failure: Failure[SplitProblem], settings: Settings, path: str) -> str:
        raise UsageError("a program's case needs the suite's recorder")
