"""``replay --shrink``: the fewest ranks, tokens and classes with which a case still fails in the same way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from conformance.core.ids import Grouping
from conformance.engine.execution import Engine
from conformance.engine.loading.resolving import Implementation
from conformance.losses.cases.problem import Problem, Unsupported
from conformance.losses.planning import fit
from conformance.report import summary
from conformance.report.model import CaseRun, Result

# A small input shows a fault only for some values, so each size is tried with this many seeds.
SEEDS = 4


@dataclass(frozen=True)
class Failure:
    """A problem, the seed of its inputs, and the results of running it."""

    problem: Problem
    seed: int
    run: CaseRun


def shrink(engine: Engine, implementation: Implementation, failure: Failure) -> Failure:
    """Reduce the ranks, tokens and classes while the same check still fails, and return the smallest failure found."""
    return _Shrinker(engine, implementation, failure).run()


class _Shrinker:
    """A search for the smallest problem that fails as ``failure`` does. ``_best`` holds the smallest so far."""

    def __init__(self, engine: Engine, implementation: Implementation, failure: Failure) -> None:
        self._engine, self._implementation, self._best = engine, implementation, failure
        self._first = summary.gravest_first(failure.run.failures)[0]
        self._seeds = range(failure.seed, failure.seed + (1 if self._first.cause == "a hang" else SEEDS))

    def run(self) -> Failure:
        if self._best.problem.step:  # whose sizes are fixed
            self._simpler_split()
            return self._best
        while True:
            before = self._best.problem
            self._fewer_ranks()
            for axis, length in enumerate(before.tokens):
                self._least(length, lambda n, axis=axis: self._with_tokens(axis, n))  # type: ignore[misc]
            if before.file is None:
                field = "width" if before.classes is None else "classes"
                self._least(getattr(before, field), lambda n, field=field: replace(self._best.problem, **{field: n}))  # type: ignore[misc]
            if self._best.problem == before:
                return self._best

    def _simpler_split(self) -> None:
        """Shrink a failing training step: try 1 or 2 micro-batches, and size 1 or 2 for each mesh dimension.

        Each change with which the step still fails is kept in ``self._best``.
        """
        if (step := self._best.problem.step) and step.micro_batches > 1:
            any(self._fails(self._best.problem.with_fields({"step.micro_batches": count})) for count in (1, 2))
        for dim, present in dict(self._best.problem.mesh.shape or {}).items():
            for size in range(1, min(present, 3)):
                shape = {**(self._best.problem.mesh.shape or {}), dim: size}
                ranks = math.prod(shape.values())
                if self._fails(
                    self._best.problem.with_fields({"grouping": Grouping(ranks, ranks), "mesh.shape": shape})
                ):
                    break

    def _with_tokens(self, axis: int, length: int) -> Problem:
        tokens = self._best.problem.tokens
        return replace(self._best.problem, tokens=(*tokens[:axis], length, *tokens[axis + 1 :]))

    def _fewer_ranks(self) -> None:
        """Try fewer ranks, from one upwards, and keep the first problem that still fails in ``self._best``."""
        problem = self._best.problem
        for world in range(1, problem.grouping.world + 1):
            sizes = [world] if problem.grouping.size == problem.grouping.world else range(world, 0, -1)
            for size in (size for size in sizes if world % size == 0 and size <= problem.grouping.size):
                grouping = Grouping(world, size, problem.grouping.strided and 1 < size < world)
                shape = problem.mesh.shape if size == problem.grouping.size else None
                smaller = problem.with_fields({"grouping": grouping, "mesh.shape": shape})
                if grouping == problem.grouping or self._fails(smaller):
                    return

    def _least(self, current: int, resized: Callable[[int], Problem]) -> None:
        """Search for the smallest ``n`` up to ``current`` at which the problem ``resized(n)`` still fails.

        The search doubles from 1 and then bisects, and leaves the smallest failure in ``self._best``.
        """
        passes, fails, size = 0, current, 1
        while passes + 1 < fails:
            if self._fails(resized(size)):
                fails = size
            else:
                passes = size
            size = min(max(2 * passes, 1), math.ceil((passes + fails) / 2))

    def _has_the_same_cause(self, result: Result) -> bool:
        """Wrong numbers may lose their likely cause on a tiny input, but must not gain another that fits by chance."""
        names_none = self._first.check in ("loss", "gradient") and not (result.diagnosis and result.diagnosis.fitting)
        return names_none or result.cause == self._first.cause

    def _fails(self, problem: Problem) -> bool:
        """Return whether ``problem`` fails like the original for some seed. If so, keep it as the best so far."""
        try:
            fitted = fit(problem, self._implementation.adapter)
        except Unsupported:
            return False
        # Label smoothing over the other classes needs at least two classes.
        least = 2 if "label_smoothing" in fitted.problem.options else 1
        if fitted.partition.classes < least:
            return False
        for seed in self._seeds:
            self._engine.start_over()
            run = self._engine.run(self._implementation, problem, seed)
            alike = (r for r in run.failures if (r.check, r.severity) == (self._first.check, self._first.severity))
            if any(map(self._has_the_same_cause, alike)):
                self._best = Failure(problem, seed, run)
                return True
        return False
