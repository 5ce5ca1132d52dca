"""What a layout is: who holds what, and how the ranks' results make a whole.

The defaults are those of plain tensors, and of results that every rank gets whole. Ranks are counted within the group.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.cases.case import Case, Partition
from conformance.cases.hypotheses import FaultHypothesis
from conformance.cases.problem import Family, Problem
from conformance.cases.tensors import Axis, Inputs, Spec
from conformance.core.declaration import Adapter, Shard

Index = slice | Tensor
Region = tuple[Index, ...]  # at most one axis is indexed by a tensor
ALL = slice(None)


class Malformed(Exception):
    """What the adapter returned is not of the kind or shape that it declares."""


@dataclass(frozen=True)
class Holding:
    tokens: Region  # one for each token axis
    classes: slice
    span: tuple[int, int, int]  # start, stop and total, as `Shard` gives them
    steps: Tensor | None = None


@dataclass(frozen=True)
class Piece:
    """The sum of these ranks' tensors is ``factor`` times the first one's region of the whole."""

    ranks: tuple[int, ...]
    factor: float = 1.0


class Layout(ABC):
    name: str
    features: frozenset[str] = frozenset({"uneven", "padded"})  # the words in `supports` that it gives meaning
    conventions: Mapping[str, tuple[str, ...]] = {"empty_shards": ("allowed", "refused")}
    splits_classes = True
    takes_files = True

    # Fitting

    def without(self, adapter: Adapter) -> frozenset[str]:
        """Return the words of ``supports`` that mean nothing in this layout, for the adapter's operation and head."""
        return frozenset()

    def refusal(self, adapter: Adapter) -> str | None:
        """Return why this layout cannot serve such a declaration, if it cannot."""
        return None

    def families(self, ranks: int) -> Iterable[Family]:
        """Its own, for a world of this many."""
        return ()

    def fuzzed_fields(self, adapter: Adapter, ranks: int) -> dict[str, tuple[Any, ...]]:
        """For `conformance fuzz`: the values of the problem's fields that it alone reads."""
        return {}

    def poses(self, problem: Problem) -> bool:
        return True

    def needs(self, problem: Problem) -> Problem:
        """With whatever options this layout needs to pose the problem."""
        return problem

    @abstractmethod
    def partition(self, problem: Problem, adapter: Adapter) -> Partition: ...

    # Who holds what

    def extra_inputs(self, case: Case) -> list[Spec]:
        return []

    def predicting(self, case: Case) -> Tensor:
        """Bool, for each token: whether it can have a loss at all."""
        return torch.ones(case.tokens, dtype=torch.bool)

    def arrange(self, case: Case, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        """An operation's inputs as this layout passes them, with its ``extra_inputs``."""
        return inputs

    @abstractmethod
    def holding(self, case: Case, rank: int) -> Holding: ...

    def region(self, case: Case, spec: Spec, rank: int) -> Region:
        """The part of a whole input, gradient or result that this rank has."""
        holding, region = self.holding(case, rank), list[Index]()
        if spec.returned and Axis.CLASSES not in spec.axes:
            return (ALL,) * len(case.tokens) if spec.has_tokens else ()
        for axis in spec.axes:
            region += holding.tokens if axis is Axis.TOKENS else [holding.classes if axis is Axis.CLASSES else ALL]
        return tuple(region)

    def pieces(self, case: Case, spec: Spec) -> list[Piece]:
        ranks = range(case.grouping.size)
        return [Piece(tuple(ranks))] if spec.partial else [Piece((rank,)) for rank in ranks]

    def replicas(self, case: Case, spec: Spec) -> list[list[int]]:
        """Sets of ranks that must hold the same bits of a result."""
        return [] if spec.partial or Axis.CLASSES in spec.axes else [list(range(case.grouping.size))]

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        return ()

    # On a rank

    def class_axis(self, case: Case) -> int:
        """Where the adapter has the classes, in tensors that have tokens too."""
        return -1

    def local(self, case: Case, spec: Spec, rank: int, part: Tensor) -> Tensor:
        """What a rank holds, given its region's values."""
        return part

    def wrap(self, case: Case, spec: Spec, local: Tensor, shard: Shard) -> Tensor:
        """An input as the adapter gets it."""
        return local

    def call(
        self,
        case: Case,
        function: Callable[..., Any],
        tensors: Mapping[Spec, Tensor],
        shard: Shard,
        options: Mapping[str, Any],
    ) -> Any:
        """Call the adapter's function with this rank's tensors, and the options that are no tensors."""
        arguments = [tensor for spec, tensor in tensors.items() if not spec.keyword]
        keywords = {spec.name: tensor for spec, tensor in tensors.items() if spec.keyword}
        return function(*arguments, shard, **options, **keywords)

    def unwrap(self, case: Case, spec: Spec, result: Any, shard: Shard) -> Tensor:
        """A result as a plain tensor."""
        if not isinstance(result, Tensor) or isinstance(result, DTensor):
            raise Malformed(f"returned {kind_of(result)} as the {spec.name}, which must be a plain tensor")
        return result


def whole_shape(case: Case, spec: Spec) -> tuple[int, ...]:
    """Of a tensor over tokens and perhaps classes, with its copies."""
    tokens = (case.tokens[0] * case.problem.copies, *case.tokens[1:]) if case.tokens else ()
    return (*(tokens if spec.has_tokens else ()), *([case.partition.columns] if Axis.CLASSES in spec.axes else []))


def indices(index: Index, length: int) -> Tensor:
    return index if isinstance(index, Tensor) else torch.arange(length)[index]


def kind_of(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
