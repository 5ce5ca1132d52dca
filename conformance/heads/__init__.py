"""Where the logits come from, one head to a file: they are given, or are the product of hidden states and a weight."""

from conformance.cases.case import Case
from conformance.heads.base import Head
from conformance.heads.linear import Linear
from conformance.heads.logits import Logits

HEADS: dict[str, Head] = {each.name: each for each in (Logits(), Linear())}


def of(case: Case) -> Head:
    return HEADS[case.problem.head]
