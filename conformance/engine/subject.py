"""What the engine needs from each kind of thing that it checks. The code for one kind, losses or training, is a *wing*.

A *problem* is a test input, a *family* is that input over dtypes and numbers of ranks, and a *case* is a problem fitted
to one implementation. Every wing has checks named "completes", "loss" and "gradient".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic

from conformance.core.declaration import DTYPES, D, Declaration
from conformance.core.errors import UsageError, suggest
from conformance.core.ids import CaseId, Grouping, groupings
from conformance.core.selection import compile_expression
from conformance.core.settings import LEVELS, MAX_WORLD_SIZE, Settings
from conformance.engine.examiner import Examiner
from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.engine.problems import BaseFamily, C, Failure, P


@dataclass(frozen=True)
class Check:
    """One property that an implementation must have, such as a right gradient. Its name is a row in every report."""

    name: str
    judge: Callable[[Any], Finding | None]  # takes the wing's evidence of one case; None if there is nothing to judge
    edition: int  # the release of the suite that added it; a baseline of an older release does not fail on it
    order: int = 0  # cases run in increasing order of this, summed over their checks


class Subject(ABC, Generic[D, P, C]):
    """An implementation as the engine sees it: which cases and checks it has, and how to observe it.

    A wing has one subclass, whose type arguments are that wing's declaration, problem and case.
    """

    declaration_type: ClassVar[type[Declaration]]
    checks: ClassVar[Mapping[str, Check]]  # all of the wing's, by name
    first_edition: ClassVar[int] = 1  # the release that added the wing, whose first cases gate under any baseline

    def __init__(self, implementation: Implementation[D]) -> None:
        self.implementation, self.declaration = implementation, implementation.declaration
        self.name = implementation.name

    @classmethod
    @abstractmethod
    def case_words(cls) -> set[str]:
        """Return every first and last part that this wing's case ids can have, by which a typo in ``-k`` is found."""

    @abstractmethod
    def families(self, grouping: Grouping, logits: str | None) -> Iterable[BaseFamily[P]]:
        """Yield the families of problems that run on these ranks. ``logits`` is the path of any ``--logits`` file."""

    @property
    def own_fields(self) -> dict[str, Any]:
        """Values for the fields of a problem that the declaration decides, and its family leaves open."""
        return {}

    @abstractmethod
    def widest_declarations(self) -> list[D]:
        """Return declarations that together have every case which a baseline may record for this implementation."""

    @abstractmethod
    def fit(self, problem: P) -> C:
        """Choose the sizes and options with which this implementation runs the problem, or raise ``Unsupported``."""

    @abstractmethod
    def examiner(self, observer: Observer, settings: Settings) -> Examiner[D, C]:
        """Create the object that runs this implementation's cases on the ranks of ``observer``, and judges them."""

    def checks_of(self, problem: P) -> Iterable[Check]:
        return self.checks.values()

    @abstractmethod
    def required_checks(self, replaying: bool, recorded: Collection[str]) -> tuple[str, ...]:
        """Return the checks that a run must judge to pass. ``recorded`` are those that the baseline saw run."""

    def unusable_features(self) -> dict[str, str]:
        """Map each word in ``supports`` that no case can use to a phrase such as "no case of distillation"."""
        return {}

    @abstractmethod
    def shrink(self, problem: P, still_fails: Callable[[P], bool]) -> None:
        """Call ``still_fails`` on ever smaller variants of a failing problem. The engine keeps the last that fails."""

    @abstractmethod
    def describe_sizes(self, case: C) -> str:
        """Give the sizes of the case's input for a message, as in "tokens [2, 3], 22 classes"."""

    @abstractmethod
    def describe_input(self, case: C, seed: int) -> dict[str, Any]:
        """Return the case's unsharded tensors and its options by name, to be shown in a script for a bug report."""

    @abstractmethod
    def standalone_test(self, failure: Failure[P], settings: Settings, path: str) -> str:
        """Return the source of a pytest file that shows the failure without this package, or raise ``UsageError``."""

    def problems(self, settings: Settings) -> list[P]:
        """Return the run's problems in running order, in which those that can share a pool of ranks are adjacent."""
        is_selected = compile_expression(settings.select or "")
        # Costly families run at one world size only: the smallest above 1, which is the cheapest that has collectives.
        declared = [world for world in settings.worlds if self.declaration.runs_at(world)]
        favoured = min(declared or settings.worlds, key=lambda world: (world == 1, world))
        planned, own = [], self.own_fields
        for world in settings.worlds:
            repeats = settings.level == "quick" and world > favoured and not settings.select
            found = [
                replace(family.problem, grouping=grouping, dtype=dtype, repeats_smaller_world=repeats, **own)
                for grouping in groupings(world)
                for family in self.families(grouping, settings.logits)
                for dtype in self._dtypes(family, settings.level, is_favoured=world == favoured)
            ]
            planned += sorted((problem for problem in found if is_selected(str(problem.id))), key=self._running_order)
        return planned

    def problems_of_any_declaration(self, settings: Settings) -> list[P]:
        """Return the problems that the run would have if the implementation declared all that it can."""
        subjects = [type(self)(replace(self.implementation, declaration=wide)) for wide in self.widest_declarations()]
        return list({problem.id: problem for subject in subjects for problem in subject.problems(settings)}.values())

    def find(self, case_id: str, logits: str | None = None) -> P:
        """Return the problem with this case id, whatever its level. Raises ``UsageError`` if there is none."""
        wanted, prefix = CaseId.parse(case_id), self.declaration.case_prefix
        grouping = wanted.grouping
        if wanted.prefix != prefix:
            raise UsageError(f"{case_id} is a {wanted.prefix} case, but the cases of {self.name} start with {prefix}")
        if not 1 <= grouping.world <= MAX_WORLD_SIZE or grouping not in groupings(grouping.world):
            raise UsageError(f"{case_id}: the group size must divide a world size of 1 to {MAX_WORLD_SIZE}")
        if wanted.dtype not in DTYPES:
            raise UsageError(f"{case_id} has an unknown dtype{suggest(wanted.dtype, DTYPES)}")
        by_name = {family.problem.name: family.problem for family in self.families(grouping, logits)}
        if wanted.family not in by_name:
            raise UsageError(f"there is no case {wanted.family!r} at {grouping}{suggest(wanted.family, by_name)}")
        return replace(by_name[wanted.family], grouping=grouping, dtype=wanted.dtype, **self.own_fields)

    def _dtypes(self, family: BaseFamily[P], level: str, is_favoured: bool) -> list[str]:
        """Return the dtypes in which the family runs, with the first declared dtype added if none of them is declared.

        There are none if the family runs at one world size only, and this is not the favoured one.
        """
        if family.one_world and LEVELS.index(level) <= LEVELS.index(family.one_world) and not is_favoured:
            return []
        dtypes = family.dtypes[level]
        if dtypes and self.declaration.dtypes.isdisjoint(dtypes):
            return [*dtypes, self.declaration.first_dtype]
        return dtypes

    def _running_order(self, problem: P) -> tuple[int, int]:
        # All that an older baseline gates must have run before hangs in newer cases can make the runner give up.
        return problem.edition, sum(check.order for check in self.checks_of(problem))


AnySubject = Subject[Any, Any, Any]
