"""A declared training step, as the engine sees it."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from conformance.core.errors import UsageError
from conformance.core.ids import Grouping, meshes
from conformance.core.settings import Settings
from conformance.engine.observer import Observer
from conformance.engine.problems import BaseFamily, Failure
from conformance.engine.subject import Subject
from conformance.training.declared import batches, planning
from conformance.training.declared.cases import StepCase, StepProblem
from conformance.training.declared.checks import CHECKS
from conformance.training.declared.declaration import CASE_PREFIX, MESH_DIMS, Trainer
from conformance.training.declared.examiner import StepExaminer
from conformance.training.declared.model import TinyModel


class StepSubject(Subject[Trainer, StepProblem, StepCase]):
    declaration_type = Trainer
    checks = CHECKS
    first_edition = 3

    @classmethod
    def case_words(cls) -> set[str]:
        steps = [row.step for rows in planning.ROWS_BY_EDITION.values() for row in rows]
        return {CASE_PREFIX} | {planning.name(shape, step) for shape in meshes(8, MESH_DIMS) for step in steps}

    def families(self, grouping: Grouping, logits: str | None) -> Iterable[BaseFamily[StepProblem]]:
        return planning.families(self.declaration, grouping)

    def widest_declarations(self) -> list[Trainer]:
        wide = replace(self.declaration, mesh_dims=frozenset(MESH_DIMS), reference="next_token")
        # Some cases need the suite's model, and others the trainer's own.
        return [replace(wide, model=None), replace(wide, model=TinyModel)]

    def fit(self, problem: StepProblem) -> StepCase:
        return planning.fit(problem, self.declaration)

    def examiner(self, observer: Observer, settings: Settings) -> StepExaminer:
        return StepExaminer(self.implementation, observer, settings)

    def required_checks(self, replaying: bool, recorded: Collection[str]) -> tuple[str, ...]:
        optional = ("loss", "update")  # a step need not return its loss, nor have an optimizer
        return ("gradient", *(check for check in optional if check in recorded))

    def shrink(self, problem: StepProblem, still_fails: Callable[[StepProblem], bool]) -> None:
        """Try 1 or 2 micro-batches, and then size 1 or 2 for each mesh dimension. The batch's sizes follow."""
        for count in range(1, min(problem.step.micro_batches, 3)):
            smaller = problem.with_fields({"step.micro_batches": count})
            if still_fails(smaller):
                problem = smaller
                break
        for dim, present in problem.mesh.shape.items():
            for size in range(1, min(present, 3)):
                shape = {**problem.mesh.shape, dim: size}
                ranks = math.prod(shape.values())
                smaller = problem.with_fields({"grouping": Grouping(ranks, ranks), "mesh.shape": shape})
                if still_fails(smaller):
                    problem = smaller
                    break

    def describe_sizes(self, case: StepCase) -> str:
        return f"tokens {[case.rows, case.positions]}, {case.vocab_size} classes"

    def describe_input(self, case: StepCase, seed: int) -> dict[str, Any]:
        split = {"mesh": dict(case.mesh), "micro_batches": case.problem.step.micro_batches}
        return split | batches.draw(batches.Recipe.of(case, seed))

    def standalone_test(self, failure: Failure[StepProblem], settings: Settings, path: str) -> str:
        raise UsageError("a trainer's case needs the suite's model and its recorder")
