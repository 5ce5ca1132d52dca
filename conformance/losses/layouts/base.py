"""The base class of *layouts*, the ways to shard a loss's tensors. An *adapter* is a loss and what it declares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.core.declaration import Shard
from conformance.core.wording import kind_of
from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.cases.tensors import Axis, Inputs, Spec
from conformance.losses.declaration import Adapter

Index = slice | Tensor
Region = tuple[Index, ...]  # at most one axis is indexed by a tensor
ALL = slice(None)


class Malformed(Exception):
    """The loss returned an object of another type or shape than it declares."""


@dataclass(frozen=True)
class Holding:
    """The tokens and classes that one rank holds, as indices into the unsharded tensors."""

    tokens: Region  # one for each token axis
    classes: slice
    span: tuple[int, int, int]  # start, stop and total, as `Shard` gives them
    steps: Tensor | None = None  # the global position of each local one, in the batch layout


@dataclass(frozen=True)
class Piece:
    """A set of ranks whose tensors are summed before they are compared with the reference.

    The sum must equal ``factor`` times the part of the unsharded reference that the first of those ranks holds.
    """

    ranks: tuple[int, ...]
    factor: float = 1.0


class Layout(ABC):
    """A way to split the tensors over the ranks, and to put the ranks' results together again.

    The defaults assume plain tensors, and a loss that every rank gets whole. Ranks are numbered within their group.
    """

    name: str
    features: frozenset[str] = frozenset({"uneven", "padded"})  # the words in `supports` that apply to this layout
    conventions: Mapping[str, tuple[str, ...]] = {"empty_shards": ("allowed", "refused")}
    splits_classes = True
    takes_files = True

    # Fitting

    def without(self, adapter: Adapter) -> frozenset[str]:
        """Return the features (values for ``supports``) that mean nothing for this adapter's loss in this layout."""
        return frozenset()

    def refusal(self, adapter: Adapter) -> str | None:
        """Return the reason why this layout cannot serve the adapter's declaration, or None if it can."""
        if adapter.conventions["mean_over"] != "tokens":
            return "a mean over sequences needs the batch layout: declare layout='batch', or mean_over='tokens'"
        return None

    def families(self, ranks: int) -> Iterable[Family]:
        """Return the test cases that only this layout has, for ``ranks`` ranks."""
        return ()

    def fuzzed_fields(self, adapter: Adapter, ranks: int) -> dict[str, tuple[Any, ...]]:
        """Return the values that `conformance fuzz` tries for the fields that only this layout reads.

        A name such as "options.ahead" stands for an option, which None leaves out.
        """
        return {}

    def can_run(self, problem: Problem) -> bool:
        """Return whether this layout can run the test input ``problem``. If not, a run leaves it out without a word."""
        return True

    def needs(self, problem: Problem) -> Problem:
        """Return ``problem`` with any options added that this layout needs to run it."""
        return problem

    @abstractmethod
    def partition(self, problem: Problem, adapter: Adapter) -> Partition:
        """Choose the sizes of the tensors and of their shards, or raise ``Unsupported``."""

    # Who holds what

    def extra_inputs(self, case: Case) -> list[Spec]:
        """Describe the inputs that the loss gets only in this layout, such as ``cu_seqlens``."""
        return []

    def can_have_loss(self, case: Case) -> Tensor:
        """Return a bool mask, shaped as the tokens, of those that can have a loss at all."""
        return torch.ones(case.tokens, dtype=torch.bool)

    def sequences(self, case: Case) -> Tensor | None:
        """If the loss is a mean over sequences, return the number of each token's sequence, and otherwise None."""
        return None

    def arrange(self, case: Case, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        """Return the unsharded ``inputs`` as this layout passes them, with its ``extra_inputs`` added."""
        return inputs

    @abstractmethod
    def holding(self, case: Case, rank: int) -> Holding:
        """Return the tokens and classes that ``rank`` holds."""

    def region(self, case: Case, spec: Spec, rank: int) -> Region:
        """Return the index that selects this rank's part of an unsharded input, gradient or result."""
        holding, region = self.holding(case, rank), list[Index]()
        if spec.returned and Axis.CLASSES not in spec.axes:
            return (ALL,) * len(case.tokens) if spec.has_tokens else ()
        for axis in spec.axes:
            region += holding.tokens if axis is Axis.TOKENS else [holding.classes if axis is Axis.CLASSES else ALL]
        return tuple(region)

    def pieces(self, case: Case, spec: Spec) -> list[Piece]:
        """Return the sets of ranks to sum and compare with the reference, for a result or an input's gradient."""
        ranks = range(case.grouping.size)
        return [Piece(tuple(ranks))] if spec.partial else [Piece((rank,)) for rank in ranks]

    def replicas(self, case: Case, spec: Spec) -> list[list[int]]:
        """Return the sets of ranks that must hold bit-identical values of the result ``spec``."""
        return [] if spec.partial or Axis.CLASSES in spec.axes else [list(range(case.grouping.size))]

    def factors(self, case: Case, what: str) -> Iterable[FaultHypothesis]:
        """Yield the guesses that ``what``, such as "gradient of the logits", is scaled by a number of ranks."""
        size, kind = case.grouping.size, "gradient" if what.startswith("gradient") else "value"
        for factor, how, times in ((1 / size, "multiplied", f"{size} x"), (size, "divided", f"1/{size} of")):
            cause = f"the {kind} is scaled by the world size: it is the right one {how} by it"
            fact = f"the {what} is scaled by the world size: it is {times} the right one, on {size} ranks"
            yield from [FaultHypothesis(cause, case, factor=factor, fact=fact)] if size > 1 else []

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        """Yield guesses at what a wrong loss in this layout computes, to be tested as causes of a failure."""
        return ()

    # On a rank

    def class_axis(self, case: Case) -> int:
        """Return the axis on which the adapter takes the classes, in tensors that also have token axes."""
        return -1

    def local(self, case: Case, spec: Spec, rank: int, part: Tensor) -> Tensor:
        """Return the rank's local tensor, given ``part``: the unsharded tensor indexed by the rank's ``region``."""
        return part

    def wrap(self, case: Case, spec: Spec, local: Tensor, shard: Shard) -> Tensor:
        """Convert a local tensor to the type that the adapter takes, such as a DTensor."""
        return local

    def call(
        self,
        case: Case,
        function: Callable[..., Any],
        tensors: Mapping[Spec, Tensor],
        shard: Shard,
        options: Mapping[str, Any],
    ) -> Any:
        """Call the adapter's function with this rank's tensors, and the options that are not tensors."""
        arguments = [tensor for spec, tensor in tensors.items() if not spec.keyword]
        keywords = {spec.name: tensor for spec, tensor in tensors.items() if spec.keyword}
        return function(*arguments, shard, **options, **keywords)

    def unwrap(self, case: Case, spec: Spec, result: Any, shard: Shard) -> Tensor:
        """Convert a returned value to a plain tensor, or raise ``Malformed`` if it has the wrong type."""
        if not isinstance(result, Tensor) or isinstance(result, DTensor):
            raise Malformed(f"returned {kind_of(result)} as the {spec.name}, which must be a plain tensor")
        return result


def whole_shape(case: Case, spec: Spec) -> tuple[int, ...]:
    """Return the unsharded shape of the token and class axes of ``spec``, including ``Problem.copies``."""
    tokens = (case.tokens[0] * case.problem.copies, *case.tokens[1:]) if case.tokens else ()
    return (*(tokens if spec.has_tokens else ()), *([case.partition.columns] if Axis.CLASSES in spec.axes else []))


def indices(index: Index, length: int) -> Tensor:
    """Return the indices that ``index`` selects on an axis of this ``length``, as a tensor."""
    return index if isinstance(index, Tensor) else torch.arange(length)[index]


def local_token(case: Case, token: tuple[int, ...], region: Region) -> tuple[int, ...] | None:
    """Return the index of a token within ``region``, whose first axes are the tokens', or None if it is outside."""
    held = [indices(index, length).tolist() for index, length in zip(region, case.tokens, strict=False)]
    pairs = list(zip(held, token, strict=True))
    return tuple(axis.index(i) for axis, i in pairs) if all(i in axis for axis, i in pairs) else None
