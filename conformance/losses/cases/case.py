"""A test case: one row of the table of inputs (a ``Problem``), fitted to what the loss under test declares."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from conformance.engine.problems import BaseCase
from conformance.losses.cases.problem import Problem


@dataclass(frozen=True)
class Partition:
    """The sizes of a case's tensors, and how they are split over the ranks."""

    tokens: tuple[int, ...]  # the whole token shape, which a layout may stretch so that every rank has some
    class_sizes: tuple[int, ...]
    vocab_size: int | None = None  # the number of real classes, if the loss is told about padding
    token_sizes: tuple[tuple[int, ...], ...] = ()  # shard sizes of each split token axis, copies included
    mesh: Mapping[str, int] = field(default_factory=dict)  # size by dimension name
    column_major: bool = False  # whether neighbouring ranks lie along the mesh's first dimension, not its last
    mesh_shards: frozenset[str] = frozenset()  # the dimensions that split their axis
    documents: tuple[int, ...] = ()  # the positions of the document boundaries, from 0 to the sequence length
    note: str | None = None

    @property
    def class_edges(self) -> list[int]:
        return [0, *itertools.accumulate(self.class_sizes)]

    @property
    def columns(self) -> int:
        """The width of the unsharded logits, including padding."""
        return sum(self.class_sizes)

    @property
    def classes(self) -> int:
        """The number of classes in the softmax: ``columns`` minus any padding that ``vocab_size`` announces."""
        return self.vocab_size or self.columns

    @property
    def count(self) -> int:
        """The number of distinct tokens, not counting the repeats that ``Problem.copies`` adds."""
        return math.prod(self.tokens)


@dataclass(frozen=True)
class Case(BaseCase[Problem]):
    """A problem with the sizes of its shards, and with only those options that the loss under test supports."""

    partition: Partition
    operation: str
    returns: tuple[str, ...]
    conventions: Mapping[str, str]
    narrow_dtype: str | None  # the 16-bit dtype to which a correct loss may round here, if any
    notes: tuple[str, ...] = ()
    narrow_softmax: bool = False  # whether the tolerance allows a softmax in `narrow_dtype`, to grade a failure

    @property
    def token_count(self) -> int:
        return self.partition.count

    @property
    def mesh(self) -> Mapping[str, int]:
        return self.partition.mesh

    @property
    def column_major(self) -> bool:
        return self.partition.column_major

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.partition.tokens

    def without_option(self, name: str) -> "Case":
        others = {key: value for key, value in self.problem.options.items() if key != name}
        return replace(self, problem=replace(self.problem, options=others))
