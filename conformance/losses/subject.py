"""A loss, as the engine sees it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from conformance.core.errors import UsageError
from conformance.core.ids import CaseId, Grouping
from conformance.core.settings import Settings
from conformance.engine.observer import Observer
from conformance.engine.problems import Failure, Unsupported
from conformance.engine.subject import Check, Subject
from conformance.losses import layouts, operations, planning
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.checks import CHECKS, checks_of, probes
from conformance.losses.declaration import Adapter, case_prefix
from conformance.losses.decorator import adapter
from conformance.losses.examiner import LossExaminer
from conformance.losses.heads import HEADS
from conformance.losses.layouts import LAYOUTS
from conformance.losses.operations import OPERATIONS
from conformance.losses.reproduction import take_home
from conformance.losses.reproduction.shrinking import Shrinker


class LossSubject(Subject[Adapter, Problem, Case]):
    declaration_type = Adapter
    checks = CHECKS

    @classmethod
    @functools.cache
    def case_words(cls) -> set[str]:
        some_loss = adapter()(lambda logits, target, shard: None)
        families = [family for table in (OPERATIONS, HEADS) for part in table.values() for family in part.families]
        families += [family for layout in LAYOUTS.values() for family in layout.families(2)]
        families += probes(some_loss)
        prefixes = {case_prefix(layout, head) for layout in LAYOUTS for head in HEADS}
        return {family.problem.name for family in families} | prefixes | {"file_0"}

    def find(self, case_id: str, logits: str | None = None) -> Problem:
        if CaseId.parse(case_id).family.startswith("file") and logits is None:
            raise UsageError(f"{case_id} came from a file of logits: pass that file again with --logits")
        return super().find(case_id, logits)

    def families(self, grouping: Grouping, logits: str | None) -> Iterable[Family]:
        return planning.families(self.declaration, grouping, logits)

    @property
    def own_fields(self) -> dict[str, Any]:
        return {"layout": layouts.of_adapter(self.declaration).name, "head": self.declaration.head}

    def widest_declarations(self) -> list[Adapter]:
        return [replace(self.declaration, returns=OPERATIONS[self.declaration.operation].returns)]

    def fit(self, problem: Problem) -> Case:
        return planning.fit(problem, self.declaration)

    def examiner(self, observer: Observer, settings: Settings) -> LossExaminer:
        return LossExaminer(self.implementation, observer, settings)

    def checks_of(self, problem: Problem) -> Iterable[Check]:
        return checks_of(problem, self.declaration)

    def required_checks(self, replaying: bool, recorded: Collection[str]) -> tuple[str, ...]:
        return ("loss",) if replaying else ("loss", "gradient")  # a single case may have no backward

    def unusable_features(self) -> dict[str, str]:
        adapter, two = replace(self.declaration, world_sizes=None), Grouping(2, 2)
        unused = set(adapter.supports)
        for family in self.families(two, logits=None):
            if not unused:
                break
            problem = replace(family.problem, grouping=two, dtype=adapter.first_dtype, **self.own_fields)
            with contextlib.suppress(Unsupported):
                unused -= planning.features(planning.fit(problem, adapter).problem, adapter)
        return dict.fromkeys(sorted(unused), f"no case of {adapter.operation} in the {adapter.case_prefix} layout")

    def shrink(self, problem: Problem, still_fails: Callable[[Problem], bool]) -> None:
        Shrinker(self.declaration, problem, still_fails).run()

    def describe_sizes(self, case: Case) -> str:
        return f"tokens {list(case.tokens)}, {case.partition.columns} classes"

    def describe_input(self, case: Case, seed: int) -> dict[str, Any]:
        inputs = operations.of(case).make(case, seed)
        return {"classes on each rank": case.partition.class_sizes, **inputs.options, **inputs.tensors}

    def standalone_test(self, failure: Failure[Problem], settings: Settings, path: str) -> str:
        return take_home.render(self.implementation, failure, settings, path)
