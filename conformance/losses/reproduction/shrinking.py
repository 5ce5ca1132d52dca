"""The search for the fewest ranks, tokens and classes with which a loss still fails."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from conformance.core.ids import Grouping
from conformance.engine.problems import Unsupported
from conformance.losses import planning
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import Adapter


@dataclass
class Shrinker:
    """Tries smaller variants of a failing problem on ``still_fails``, and keeps in ``smallest`` the last that fails."""

    adapter: Adapter
    smallest: Problem
    still_fails: Callable[[Problem], bool]

    def run(self) -> None:
        before = None
        while self.smallest != before:
            before = self.smallest
            self._try_fewer_ranks()
            for axis, length in enumerate(before.tokens):
                self._search(length, functools.partial(self._with_tokens, axis))
            if before.file is None:
                self._search(before.classes or before.width, self._with_classes)

    def _with_tokens(self, axis: int, length: int) -> Problem:
        tokens = self.smallest.tokens
        return replace(self.smallest, tokens=(*tokens[:axis], length, *tokens[axis + 1 :]))

    def _with_classes(self, count: int) -> Problem:
        return self.smallest.with_fields({"width" if self.smallest.classes is None else "classes": count})

    def _try_fewer_ranks(self) -> None:
        """Try each smaller number of ranks, from one upwards, until one still fails."""
        problem, present = self.smallest, self.smallest.grouping
        for world in range(1, present.world + 1):
            for size in [world] if present.whole else range(min(world, present.size), 0, -1):
                if world % size:
                    continue
                grouping = Grouping(world, size, strided=present.strided and 1 < size < world)
                shape = problem.mesh.shape if size == present.size else None
                if grouping == present or self._fails(problem.with_fields({"grouping": grouping, "mesh.shape": shape})):
                    return

    def _search(self, present: int, resized: Callable[[int], Problem]) -> None:
        """Find the smallest ``n`` up to ``present`` at which ``resized(n)`` still fails: double from 1, then bisect."""
        passes, fails, size = 0, present, 1
        while passes + 1 < fails:
            if self._fails(resized(size)):
                fails = size
            else:
                passes = size
            size = min(max(2 * passes, 1), math.ceil((passes + fails) / 2))

    def _fails(self, problem: Problem) -> bool:
        try:
            case = planning.fit(problem, self.adapter)
        except Unsupported:
            return False
        least = 2 if "label_smoothing" in case.problem.options else 1  # smoothing over the other classes needs some
        if case.partition.classes < least or not self.still_fails(problem):
            return False
        self.smallest = problem
        return True
