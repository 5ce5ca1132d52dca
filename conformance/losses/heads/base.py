"""The base class of heads, which say how the logits are computed from the loss's inputs.

Those inputs are the head's *factors*: the logits themselves, or hidden states and a weight. A head knows nothing of
sharding. ``columns`` is the vocabulary size with any padding, and ``classes`` the size without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.cases.tensors import TORCH_DTYPES, Spec
from conformance.losses.tolerances.expected import Expected


class Head(ABC):
    name: str
    is_fused: bool  # whether the loss makes the logits itself, so that a case cannot choose their every value
    layouts: tuple[str, ...] | None = None  # those in which it can be declared; None for all
    conventions: Mapping[str, tuple[str, ...]] = {}  # the allowed values by name; the first is the default
    families: Sequence[Family] = ()  # the cases that only this head has
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {}  # for `conformance fuzz`: the values of the fields that it reads

    def needs(self, problem: Problem) -> Problem:
        """Return ``problem`` with any options added that this head needs in order to produce its logits."""
        return problem

    def narrow_dtype(self, problem: Problem) -> str | None:
        """Return the 16-bit dtype to which a correct loss may round in this problem, if there is one."""
        return problem.dtype if problem.dtype in ("bf16", "fp16") else None

    @abstractmethod
    def factors(self, conventions: Mapping[str, str]) -> tuple[Spec, ...]:
        """Describe the inputs that make the logits, in the order in which the loss takes them."""

    def largest_scale(self, case: Case) -> float:
        """Return the largest scale at which logits, which reach 6 times the scale, have finite differences.

        Except in fp16, sums of those differences over all classes or all tokens stay finite too.
        """
        dtype = case.problem.dtype
        # fp16 has too little range to leave room for sums, and any correct loss sums it in fp32.
        terms = 1 if dtype == "fp16" else max(case.partition.classes, case.partition.count)
        return torch.finfo(TORCH_DTYPES[dtype]).max / (16 * terms)

    @abstractmethod
    def draw(self, case: Case, row_source: RowSource) -> tuple[list[Array], Array]:
        """Draw the factors. Return them, and the ``[tokens, classes]`` logits that they make, without the padding."""

    @abstractmethod
    def factored(self, case: Case, rows: Array) -> list[Array]:
        """Return factors that make exactly these ``[tokens, classes]`` logits."""

    @abstractmethod
    def logits(self, factors: Sequence[Tensor]) -> Tensor:
        """Compute the ``[tokens, columns]`` logits in fp64, from the very values that the loss under test got."""

    @abstractmethod
    def logits_error(self, case: Case, factors: Sequence[Tensor], logits: Tensor) -> Tensor:
        """Return the absolute error allowed in a correct loss's own logits: 0-d, or shaped as ``logits``."""

    @abstractmethod
    def gradients(
        self, case: Case, factors: Sequence[Tensor], exact: Tensor, own: Tensor, tolerance: Tensor
    ) -> list[Expected]:
        """Return each factor's expected gradient, from the ``[tokens, columns]`` gradient of the logits.

        ``exact`` is that gradient in fp64, ``own`` is PyTorch's in the case's dtype, and ``tolerance`` its tolerance.
        """

    def hypotheses(self, case: Case) -> Iterable[FaultHypothesis]:
        """Yield guesses at what a wrong loss with this head computes, to be tested as causes of a failure."""
        return ()
