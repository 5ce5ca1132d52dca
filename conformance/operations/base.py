"""What an operation is: its tensors, its families of cases, its fp64 reference and its tolerance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance import heads, layouts
from conformance.cases import drawing
from conformance.cases.case import Case
from conformance.cases.hypotheses import FaultHypothesis
from conformance.cases.patterns import RowSource
from conformance.cases.problem import Family, Problem
from conformance.cases.tensors import PER_TOKEN, TORCH_DTYPES, Inputs, Spec
from conformance.core.declaration import Adapter
from conformance.tolerances.expected import Expected


@dataclass(frozen=True)
class Judging:
    strict: bool = False  # whether nothing is allowed for PyTorch's own error
    device: str = "cpu"  # where that error is measured

    def answers(self, case: Case, solve: "Callable[..., Answer]", *logits: Tensor) -> "tuple[Answer, Answer]":
        """``solve(*logits)`` in fp64, and as PyTorch itself gives it in the case's dtype, unless that earns nothing."""
        exact = solve(*logits)
        if self.strict or case.problem.dtype == "fp64":
            return exact, exact
        dtype = TORCH_DTYPES[case.narrow_dtype or case.problem.dtype]
        given = [each.to(self.device, dtype) for each in logits]
        own = solve(*given)
        if case.problem.mode == "autocast" and case.narrow_dtype:  # where some steps are in fp32, and some are not
            with torch.autocast(torch.device(self.device).type, dtype):
                own = exact.farther(own, solve(*given))
        return exact, own


@dataclass(frozen=True)
class Answer:
    """A reference's results, in fp64 on the CPU, with the tokens flattened."""

    results: dict[str, Tensor]  # by returned value
    token_losses: Tensor
    gradient: Tensor  # [tokens, columns], to the logits before any option acts

    def farther(self, one: "Answer", other: "Answer") -> "Answer":
        """Of each number, the one that is farther from this answer's."""

        def pick(own: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return torch.where((b - own).abs() > (a - own).abs(), b, a)

        return Answer(
            {name: pick(value, one.results[name], other.results[name]) for name, value in self.results.items()},
            pick(self.token_losses, one.token_losses, other.token_losses),
            pick(self.gradient, one.gradient, other.gradient),
        )


class Operation(ABC):
    name: str
    layouts: tuple[str, ...] | None = None  # None for all
    families: Sequence[Family]
    features: frozenset[str]  # the words in `supports` that it gives meaning
    conventions: Mapping[str, tuple[str, ...]] = {}  # of each, the first is the default
    returns: tuple[str, ...] = ("loss",)
    ignoring: str  # the feature by which a token has no loss
    takes_files = False
    # For `conformance fuzz`: the values of keywords that are no `Option`, and of the fields that it alone reads.
    own_options: Mapping[str, tuple[float | bool, ...]] = {}
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {}

    @abstractmethod
    def arguments(self, head: str, conventions: Mapping[str, str]) -> list[Spec]:
        """The positional inputs."""

    def keywords(self, case: Case) -> list[Spec]:
        """The options that are tensors."""
        return []

    def results(self, case: Case) -> list[Spec]:
        axes = PER_TOKEN if case.problem.reduction == "none" else ()
        return [Spec("loss", axes, differentiable=True, returned=True)]

    def fit(self, problem: Problem, adapter: Adapter) -> Problem:
        """With the options by which it poses the problem; raises ``Unsupported``."""
        return problem

    def admit(self, case: Case) -> None:  # noqa: B027
        """Raises ``Unsupported`` if it has no reference at the sizes that the layout chose."""

    def defines(self, problem: Problem) -> bool:
        """Whether correct losses agree on such a mix of choices. Only `conformance fuzz` asks."""
        return not (problem.non_finite and "ignored" in problem.non_finite and not problem.ignored)

    def notes(self, problem: Problem, adapter: Adapter) -> tuple[str, ...]:
        return ()

    def reads_ids(self, returns: Sequence[str]) -> bool:
        """Whether a result depends on class ids that could be out of range."""
        return False

    @abstractmethod
    def draw(self, case: Case, row_source: RowSource, bad_id: int | None) -> Inputs:
        """``bad_id`` goes to the token ``bad_token(case)``."""

    @abstractmethod
    def expect(self, case: Case, inputs: Inputs, judging: Judging) -> dict[str, Expected]:
        """By returned value and by differentiable input."""

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        return ()

    def specs(self, case: Case) -> dict[str, Spec]:
        """Every tensor of a call: the positional inputs in their order, the keywords, and the results."""
        inputs = self.arguments(case.problem.head, case.conventions) + self.keywords(case)
        return {spec.name: spec for spec in (*inputs, *layouts.of(case).extra_inputs(case), *self.results(case))}

    def make(self, case: Case, seed: int, group: int = 0, variant: int = 0, bad_id: int | None = None) -> Inputs:
        scale = case.problem.scale if math.isfinite(case.problem.scale) else heads.of(case).largest_scale(case)
        row_source = drawing.row_source(case, seed, group, variant, scale)
        return layouts.of(case).arrange(case, self.draw(case, row_source, bad_id), row_source.rng)


def bad_token(case: Case) -> int:
    """The flat index of the token that gets a bad class id."""
    able = layouts.of(case).predicting(case).reshape(-1).nonzero()[:, 0]
    return int(able[len(able) * 2 // 3])


def plain_options(case: Case) -> dict[str, float | int | str]:
    """The keywords that are no tensors."""
    options: dict[str, float | int | str] = {n: value for n, value in case.problem.options.items() if value is not True}
    if case.partition.vocab_size:
        options["vocab_size"] = case.partition.vocab_size
    if case.problem.reduction != "none":
        options["reduction"] = case.problem.reduction
    return options


def upstream_of_one_copy(case: Case, inputs: Inputs) -> dict[str, Tensor]:
    """In fp64. A mean over copies gives each its share."""
    share = case.problem.copies if case.problem.reduction == "mean" else 1
    return {name: value.double() / (share if name == "loss" else 1) for name, value in inputs.upstream.items()}
