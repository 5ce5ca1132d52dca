"""Where the logits come from, one head to a file: they are given, or are the product of hidden states and a weight."""

from conformance.losses.cases.case import Case
from conformance.losses.heads.base import Head
from conformance.losses.heads.linear import Linear
from conformance.losses.heads.logits import Logits

HEADS: dict[str, Head] = {each.name: each for each in (Logits(), Linear())}


def of(case: Case) -> Head:
    return HEADS[case.problem.head]
