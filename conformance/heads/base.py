"""What a head is: the inputs that make the logits, and the way from the logits' gradient to theirs.

Those inputs are its *factors*. A head knows nothing of ranks: the layout splits each factor by its axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.hypotheses import FaultHypothesis
from conformance.cases.patterns import Array, RowSource
from conformance.cases.problem import Family, Problem
from conformance.cases.tensors import Spec
from conformance.tolerances.expected import Expected


class Head(ABC):
    name: str
    is_fused: bool  # whether the loss makes the logits itself, so that a case cannot choose their every value
    layouts: tuple[str, ...] | None = None  # those in which it can be declared; None for all
    conventions: Mapping[str, tuple[str, ...]] = {}  # of each, the first value is the default
    families: Sequence[Family] = ()  # the cases that only this head has
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {}  # for `conformance fuzz`: the values of the fields that it reads

    def needs(self, problem: Problem) -> Problem:
        """Add whatever options this head needs in order to make the problem's logits."""
        return problem

    def narrow_dtype(self, problem: Problem) -> str | None:
        """Return the 16-bit dtype to which a correct loss may round in this problem, if there is one."""
        return problem.dtype if problem.dtype in ("bf16", "fp16") else None

    @abstractmethod
    def factors(self, conventions: Mapping[str, str]) -> tuple[Spec, ...]:
        """Describe the inputs that make the logits, in the order in which the adapter takes them."""

    @abstractmethod
    def largest_scale(self, case: Case) -> float:
        """Return the largest scale of logits at which a correct loss still has a finite result."""

    @abstractmethod
    def draw(self, case: Case, row_source: RowSource) -> tuple[list[Array], Array]:
        """Draw the factors. Return them, and the ``[tokens, classes]`` logits that they make, without the padding."""

    @abstractmethod
    def factored(self, case: Case, rows: Array) -> list[Array]:
        """Return factors that make exactly these ``[tokens, classes]`` logits."""

    @abstractmethod
    def logits(self, factors: Sequence[Tensor]) -> Tensor:
        """Compute the ``[tokens, columns]`` logits in fp64, from the very values that the implementation got."""

    @abstractmethod
    def logits_error(self, case: Case, factors: Sequence[Tensor], logits: Tensor) -> Tensor:
        """Return how far a correct loss's own logits may be from these: 0-d, or shaped as they are."""

    @abstractmethod
    def gradients(
        self, case: Case, factors: Sequence[Tensor], exact: Tensor, own: Tensor, tolerance: Tensor
    ) -> list[Expected]:
        """Return each factor's expected gradient, from the logits': the exact one, PyTorch's own, and its tolerance."""

    def hypotheses(self, case: Case) -> Iterable[FaultHypothesis]:
        """Yield the usual faults of such a head, for the report to try as causes."""
        return ()
