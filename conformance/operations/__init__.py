"""What is computed, one operation to a file."""

from conformance.cases.case import Case
from conformance.operations.base import Operation
from conformance.operations.cross_entropy import CrossEntropy

OPERATIONS: dict[str, Operation] = {each.name: each for each in (CrossEntropy(),)}


def of(case: Case) -> Operation:
    return OPERATIONS[case.operation]
