"""Who holds what: for each layout, a rank's region of every whole tensor."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance.cases.case import Case

Region = tuple[slice, ...]
ALL = slice(None)


@dataclass(frozen=True)
class Holding:
    tokens: Region  # one slice for each token axis
    classes: slice
    span: tuple[int, int, int]  # start, stop and total, as `Shard` gives them

    def region(self, name: str) -> Region:
        """The part of the whole input, gradient or returned value ``name`` that this rank has."""
        if name in ("logits", "softmax", "soft_labels"):
            return (*self.tokens, self.classes)
        if name in ("weight", "bias"):
            return (self.classes,)
        return self.tokens if name in ("target", "temperature") else ()


def holding(case: Case, rank: int) -> Holding:
    """``rank`` is within the group."""
    return _LAYOUTS[case.layout](case, rank)


def _part(sizes: tuple[int, ...], index: int) -> slice:
    edges = [0, *itertools.accumulate(sizes)]
    return slice(edges[index], edges[index + 1])


def _by_classes(case: Case, rank: int) -> Holding:
    classes = _part(case.class_sizes, rank)
    return Holding((ALL,) * len(case.tokens), classes, (classes.start, classes.stop, sum(case.class_sizes)))


def _by_sequence(case: Case, rank: int) -> Holding:
    steps = _part(case.token_sizes[0], rank)
    return Holding((steps, *(ALL,) * (len(case.tokens) - 1)), ALL, (steps.start, steps.stop, case.tokens[0]))


def _by_mesh(case: Case, rank: int) -> Holding:
    at = dict(zip(case.mesh, map(int, np.unravel_index(rank, tuple(case.mesh.values()))), strict=True))
    tokens = [_part(sizes, at.get(dim, 0)) for sizes, dim in zip(case.token_sizes, ("dp", "sp"), strict=False)]
    classes = _by_classes(case, at["tp"])
    return Holding((*tokens, *classes.tokens[len(tokens) :]), classes.classes, classes.span)


_LAYOUTS: dict[str, Callable[[Case, int], Holding]] = {
    "vocab": _by_classes,
    "linear": _by_classes,
    "sequence": _by_sequence,
    "mesh": _by_mesh,
}
