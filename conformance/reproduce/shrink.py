"""``replay --shrink``: the fewest ranks, tokens and classes with which a case still fails in the same way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from conformance.cases.case import Case, Grouping
from conformance.cases.fitting import Unsupported, fit
from conformance.loading import Implementation
from conformance.report.model import CaseRun
from conformance.runner.session import Runner

# A small input shows a fault only with the right values, so each size gets several.
SEEDS = 4


@dataclass(frozen=True)
class Failure:
    case: Case
    seed: int
    run: CaseRun


def shrink(runner: Runner, implementation: Implementation, failure: Failure) -> Failure:
    return _Shrinker(runner, implementation, failure).run()


class _Shrinker:
    def __init__(self, runner: Runner, implementation: Implementation, failure: Failure) -> None:
        self._runner, self._implementation, self._best = runner, implementation, failure
        self._first = failure.run.failures[0]
        self._seeds = range(failure.seed, failure.seed + (1 if self._first.cause == "a hang" else SEEDS))

    def run(self) -> Failure:
        while True:
            before = self._best.case
            self._fewer_ranks()
            for axis, length in enumerate(before.tokens):
                self._least(length, lambda n, axis=axis: self._with_tokens(axis, n))  # type: ignore[misc]
            if before.file is None:
                field = "width" if before.classes is None else "classes"
                self._least(getattr(before, field), lambda n, field=field: replace(self._best.case, **{field: n}))  # type: ignore[misc]
            if self._best.case == before:
                return self._best

    def _with_tokens(self, axis: int, length: int) -> Case:
        tokens = self._best.case.tokens
        return replace(self._best.case, tokens=(*tokens[:axis], length, *tokens[axis + 1 :]))

    def _fewer_ranks(self) -> None:
        case = self._best.case
        for world in range(1, case.grouping.world + 1):
            sizes = [world] if case.world_size == case.grouping.world else range(world, 0, -1)
            for size in (size for size in sizes if world % size == 0 and size <= case.world_size):
                grouping = Grouping(world, size, case.grouping.strided and 1 < size < world)
                mesh = case.mesh if size == case.world_size else {}
                if grouping == case.grouping or self._fails(replace(case, grouping=grouping, mesh=mesh)):
                    return

    def _least(self, current: int, resized: Callable[[int], Case]) -> None:
        """Double up from 1 until it fails, then bisect: a fault at a tile's edge is found exactly."""
        passes, fails, size = 0, current, 1
        while passes + 1 < fails:
            if self._fails(resized(size)):
                fails = size
            else:
                passes = size
            size = min(max(2 * passes, 1), math.ceil((passes + fails) / 2))

    def _fails(self, case: Case) -> bool:
        try:
            fitted = fit(case, self._implementation.adapter)
        except Unsupported:
            return False
        # The smoothing conventions, and the ids of some cases, need classes to spare.
        least = 2 if "label_smoothing" in fitted.options else 1
        if (fitted.vocab_size is not None and fitted.vocab_size < least) or fitted.real_classes < least:
            return False
        for seed in self._seeds:
            self._runner.forget_failures()
            run = self._runner.run(self._implementation, case, seed)
            same_way = self._first.check in ("loss", "gradient")  # their causes name a guess, which needs more data
            if any(r.check == self._first.check and (same_way or r.cause == self._first.cause) for r in run.failures):
                self._best = Failure(case, seed, run)
                return True
        return False
