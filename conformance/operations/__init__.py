"""What is computed, one operation to a file."""

from conformance.cases.case import Case
from conformance.operations.base import Operation
from conformance.operations.cross_entropy import CrossEntropy
from conformance.operations.distillation import Distillation
from conformance.operations.top_k_distillation import TopKDistillation

OPERATIONS: dict[str, Operation] = {each.name: each for each in (CrossEntropy(), Distillation(), TopKDistillation())}


def of(case: Case) -> Operation:
    return OPERATIONS[case.operation]
