"""What the engine knows of test inputs. The code for losses and that for training each add fields to these classes.

A *problem* is a test input, before any implementation is known. A *family* is one problem over dtypes and numbers of
ranks. A *case* is a problem whose sizes and options were chosen for one implementation.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from conformance.core.declaration import Declaration
from conformance.core.ids import CaseId, Grouping
from conformance.report.model import CaseRun

UNDATED = 0


class Unsupported(Exception):
    """The implementation cannot run this problem, so the report lists the case as "unsupported"."""


class Undeclared(Unsupported):
    """The problem needs ``features``, such as an option or a dtype, that the implementation does not declare."""

    def __init__(self, *features: str) -> None:
        self.features = tuple(sorted(features))
        super().__init__(f"does not declare {', '.join(self.features)}")


@dataclass(frozen=True)
class BaseProblem(ABC):
    """One row of a table of test inputs, in one dtype and on one number of ranks."""

    FIXED: ClassVar[tuple[str, ...]] = ("name", "edition", "repeats_smaller_world")  # which --change may not set

    name: str  # the last part of its case id
    grouping: Grouping = Grouping(1, 1)
    dtype: str = "fp32"
    edition: int = UNDATED  # the release of the suite that added it; an older baseline excuses its failures
    time_limit: int = 1  # as a multiple of the run's time-out
    slow_network: bool = True  # whether an async collective's results appear only when it is waited for
    long_skips_interpreter: bool = False  # whether, with over 2,048 tokens, it is skipped in Triton's interpreter
    repeats_smaller_world: bool = False  # whether the run has it on fewer ranks too, so that a slow check may skip it

    @property
    @abstractmethod
    def id(self) -> CaseId: ...

    @property
    @abstractmethod
    def traits(self) -> tuple[str, ...]:
        """Phrases that describe this problem. A report uses them to say what the failing cases have in common."""

    @property
    def report_fields(self) -> dict[str, Any]:
        """Values for the fields of the report's entry (``CaseRun``) that only a loss or only a step has."""
        return {}

    @property
    def is_empty(self) -> bool:
        """Whether the input has no tokens, so that a pass says nothing of the implementation's values."""
        return False

    @property
    def is_from_file(self) -> bool:
        """Whether the input comes from the user's ``--logits`` file."""
        return False

    def with_fields(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these fields changed. A name may reach into a nested dataclass, as "mesh.shape" does."""
        problem = self
        for name, value in values.items():
            part, _, inner = name.partition(".")
            problem = replace(problem, **{part: replace(getattr(problem, part), **{inner: value}) if inner else value})
        return problem

    def check_declared(self, declaration: Declaration) -> None:
        """Raise ``Undeclared`` unless the declaration has this problem's dtype and world size."""
        if self.dtype not in declaration.dtypes:
            raise Undeclared(f"the dtype {self.dtype}")
        if not declaration.runs_at(self.grouping.size):
            raise Undeclared(f"world size {self.grouping.size}")


P = TypeVar("P", bound=BaseProblem)


@dataclass(frozen=True)
class BaseFamily(Generic[P]):
    """A named problem, which a run repeats in several dtypes and on several numbers of ranks."""

    problem: P
    dtypes: Mapping[str, list[str]]  # by level; with none, that level leaves the family out
    one_world: str | None = None  # at this level and below it runs at only one world size, because it is slow


@dataclass(frozen=True)
class BaseCase(ABC, Generic[P]):
    """A problem that was fitted to one implementation. With a seed, it determines the inputs of every rank."""

    problem: P

    @property
    def grouping(self) -> Grouping:
        return self.problem.grouping

    @property
    @abstractmethod
    def token_count(self) -> int: ...

    @property
    @abstractmethod
    def mesh(self) -> Mapping[str, int]:
        """The size of each dimension of the device mesh, by name. It is empty if the case has no mesh."""

    @property
    def column_major(self) -> bool:
        """Whether neighbouring ranks lie along the mesh's first dimension, not its last."""
        return False


C = TypeVar("C", bound=BaseCase[Any])


@dataclass(frozen=True)
class Failure(Generic[P]):
    """A problem that fails, with the seed of its inputs and the results of running it."""

    problem: P
    seed: int
    run: CaseRun
