"""The operations that a loss can compute, such as cross-entropy or distillation, one in each file."""

from conformance.losses.cases.case import Case
from conformance.losses.operations.base import Operation
from conformance.losses.operations.cross_entropy import CrossEntropy
from conformance.losses.operations.distillation import Distillation
from conformance.losses.operations.top_k_distillation import TopKDistillation

OPERATIONS: dict[str, Operation] = {each.name: each for each in (CrossEntropy(), Distillation(), TopKDistillation())}


def of(case: Case) -> Operation:
    return OPERATIONS[case.operation]
