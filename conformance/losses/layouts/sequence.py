"""The sequence layout: each rank holds a range of the first token axis, with every class."""

from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import PREDICTIONS, Spec
from conformance.losses.declaration import Adapter
from conformance.losses.layouts import splitting
from conformance.losses.layouts.base import ALL, Holding, Layout, Region


class Sequence(Layout):
    name = "sequence"
    splits_classes = False

    def without(self, adapter: Adapter) -> frozenset[str]:
        return frozenset({"bias"})

    def partition(self, problem: Problem, adapter: Adapter) -> Partition:
        # The classes are not split here. Their shard sizes only serve the patterns of rows and targets.
        ranks = problem.grouping.size
        classes = splitting.classes(
            problem, adapter, 1 if problem.file or problem.copies > 1 else ranks, None, even=True
        )
        return splitting.tokens(problem, classes, [ranks], adapter.split)

    def holding(self, case: Case, rank: int) -> Holding:
        (sizes,) = case.partition.token_sizes
        positions = splitting.part(sizes, rank)
        return Holding(
            (positions, *(ALL,) * (len(case.tokens) - 1)), ALL, (positions.start, positions.stop, sum(sizes))
        )

    def region(self, case: Case, spec: Spec, rank: int) -> Region:
        """Predictions are of the rank's own positions, like the target that they are compared with."""
        return self.holding(case, rank).tokens if spec == PREDICTIONS else super().region(case, spec, rank)

    def replicas(self, case: Case, spec: Spec) -> list[list[int]]:
        return [] if spec == PREDICTIONS else super().replicas(case, spec)
