"""The vocab layout: each rank holds a range of the classes, for every token."""

from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import Adapter
from conformance.losses.layouts import splitting
from conformance.losses.layouts.base import ALL, Holding, Layout


class Vocab(Layout):
    name = "vocab"

    def partition(self, problem: Problem, adapter: Adapter) -> Partition:
        return splitting.classes(problem, adapter, problem.grouping.size, adapter.split)

    def holding(self, case: Case, rank: int) -> Holding:
        classes = splitting.part(case.partition.class_sizes, rank)
        return Holding((ALL,) * len(case.tokens), classes, (classes.start, classes.stop, case.partition.columns))
