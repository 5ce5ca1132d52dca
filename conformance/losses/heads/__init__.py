"""Heads, one in each file, which say whether a loss is given logits or computes them as ``hidden @ weight.T``."""

from conformance.losses.cases.case import Case
from conformance.losses.heads.base import Head
from conformance.losses.heads.linear import Linear
from conformance.losses.heads.logits import Logits

HEADS: dict[str, Head] = {each.name: each for each in (Logits(), Linear())}


def of(case: Case) -> Head:
    return HEADS[case.problem.head]
