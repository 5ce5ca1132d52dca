"""The base class of *operations*, the kinds of loss (such as cross-entropy), and the helpers that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.losses import heads, layouts
from conformance.losses.cases import drawing
from conformance.losses.cases.case import Case
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.patterns import RowSource
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.cases.tensors import PER_TOKEN, TORCH_DTYPES, Inputs, Spec
from conformance.losses.declaration import Adapter
from conformance.losses.tolerances.expected import Expected


@dataclass(frozen=True)
class Judging:
    """Settings that say how much of PyTorch's own rounding error the tolerance allows for."""

    strict: bool = False  # whether nothing is allowed for PyTorch's own error
    device: str = "cpu"  # where PyTorch's error is measured

    def answers(self, case: Case, solve: "Callable[..., Answer]", *logits: Tensor) -> "tuple[Answer, Answer]":
        """Return ``(exact, own)``: ``solve(*logits)`` in fp64, and as PyTorch computes it in the case's dtype.

        In strict mode and for fp64 input nothing is allowed for PyTorch's error, so ``own`` is ``exact``.
        """
        exact = solve(*logits)
        if self.strict or case.problem.dtype == "fp64":
            return exact, exact
        dtype = TORCH_DTYPES[case.narrow_dtype or case.problem.dtype]
        given = [each.to(self.device, dtype) for each in logits]
        own = solve(*given)
        if case.problem.mode == "autocast" and case.narrow_dtype:  # autocast runs only some ops in fp32
            with torch.autocast(torch.device(self.device).type, dtype):
                own = exact.farther(own, solve(*given))
        return exact, own


@dataclass(frozen=True)
class Answer:
    """A reference's results, in fp64 on the CPU, with the tokens flattened."""

    results: dict[str, Tensor]  # by returned value
    token_losses: Tensor
    gradient: Tensor  # [tokens, columns], with respect to the logits before any transform

    def farther(self, one: "Answer", other: "Answer") -> "Answer":
        """Return, element by element, whichever of ``one`` and ``other`` is farther from this answer."""

        def pick(own: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return torch.where((b - own).abs() > (a - own).abs(), b, a)

        return Answer(
            {name: pick(value, one.results[name], other.results[name]) for name, value in self.results.items()},
            pick(self.token_losses, one.token_losses, other.token_losses),
            pick(self.gradient, one.gradient, other.gradient),
        )


class Operation(ABC):
    """A kind of loss: its tensors, its test cases (``families``), its fp64 reference and its tolerance."""

    name: str
    layouts: tuple[str, ...] | None = None  # None for all
    families: Sequence[Family]
    features: frozenset[str]  # the words in `supports` that apply to this operation
    conventions: Mapping[str, tuple[str, ...]] = {}  # the allowed values by name; the first is the default
    returns: tuple[str, ...] = ("loss",)
    ignoring: str  # the word in `supports` for leaving tokens out of the loss
    takes_files = False  # whether it can run on a `--logits` file
    # For `conformance fuzz`: values to try for keywords that are not `Option`s, and for this operation's own fields.
    own_options: Mapping[str, tuple[float | bool, ...]] = {}
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {}

    @abstractmethod
    def arguments(self, head: str, conventions: Mapping[str, str]) -> list[Spec]:
        """Describe the positional inputs, in the order in which the loss takes them."""

    def keywords(self, case: Case) -> list[Spec]:
        """Describe the tensors that are passed by keyword."""
        return []

    def results(self, case: Case) -> list[Spec]:
        """Describe the values that the loss returns, in order."""
        axes = PER_TOKEN if case.problem.reduction == "none" else ()
        return [Spec("loss", axes, differentiable=True, returned=True)]

    def returned(self, problem: Problem, adapter: Adapter) -> tuple[str, ...]:
        """Name the values that the loss must return for this problem, in order."""
        return adapter.returns

    def fit(self, problem: Problem, adapter: Adapter) -> Problem:
        """Return ``problem`` with the options that this operation needs to run it, or raise ``Unsupported``."""
        return problem

    def check_sizes(self, case: Case) -> None:  # noqa: B027
        """Raise ``Unsupported`` if the right answer is not defined at the case's sizes, such as for a single class."""

    def is_well_defined(self, problem: Problem) -> bool:
        """Return whether all correct losses agree on this problem's result. Only `conformance fuzz` calls this."""
        return not (problem.non_finite and "ignored" in problem.non_finite and not problem.ignored)

    def notes(self, problem: Problem, adapter: Adapter) -> tuple[str, ...]:
        """Return remarks for the report on how the inputs were changed to suit what the loss declares."""
        return ()

    def reads_ids(self, returns: Sequence[str]) -> bool:
        """Return whether any of the results ``returns`` depends on class ids that could be out of range."""
        return False

    @abstractmethod
    def draw(self, case: Case, row_source: RowSource, bad_id: int | None) -> Inputs:
        """Draw the unsharded inputs. If ``bad_id`` is given, the token ``bad_token(case)`` gets it as a class id."""

    @abstractmethod
    def expect(self, case: Case, inputs: Inputs, judging: Judging) -> dict[str, Expected]:
        """Compute the expected value and tolerance of each result and each input's gradient, keyed by spec name."""

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        """Yield guesses at what a wrong loss of this kind computes, to be tested as causes of a failure."""
        return ()

    def specs(self, case: Case) -> dict[str, Spec]:
        """Describe every tensor of a call, by name: the positional inputs in order, the keywords, then the results."""
        inputs = self.arguments(case.problem.head, case.conventions) + self.keywords(case)
        return {spec.name: spec for spec in (*inputs, *layouts.of(case).extra_inputs(case), *self.results(case))}

    def make(self, case: Case, seed: int, group: int = 0, variant: int = 0, bad_id: int | None = None) -> Inputs:
        """Draw the case's unsharded inputs from ``seed``, with any masks and tensors that its layout of shards adds.

        Each ``group`` of ranks and each ``variant`` number gets different values. See ``draw`` for ``bad_id``.
        """
        scale = case.problem.scale if math.isfinite(case.problem.scale) else heads.of(case).largest_scale(case)
        row_source = drawing.row_source(case, seed, group, variant, scale)
        return layouts.of(case).arrange(case, self.draw(case, row_source, bad_id), row_source.rng)


def bad_token(case: Case) -> int:
    """Return the flat index of the token that gets an out-of-range class id."""
    candidates = layouts.of(case).can_have_loss(case).reshape(-1).nonzero()[:, 0]
    return int(candidates[len(candidates) * 2 // 3])


def plain_options(case: Case) -> dict[str, float | int | str]:
    """Return the loss's keyword arguments that are not tensors."""
    options: dict[str, float | int | str] = {n: value for n, value in case.problem.options.items() if value is not True}
    if case.partition.vocab_size:
        options["vocab_size"] = case.partition.vocab_size
    if case.problem.reduction != "none":
        options["reduction"] = case.problem.reduction
    return options
