"""A check of a loss: two calls on the same input give the same bits."""

import torch

from conformance.engine.finding import PASSED, failed
from conformance.losses.calls.caller import ONCE, Caller, Scenario
from conformance.losses.cases.problem import edition, family
from conformance.losses.checks.registry import check

AGAIN = Scenario("again", Caller.call)
FAMILIES = edition(2, family("repeated", probe="repeatable"))


@check(edition=2, families=lambda adapter: FAMILIES, scenarios=lambda case: [AGAIN])
def repeatable(evidence):
    first, second = (evidence.results(evidence.calls(scenario)) for scenario in (ONCE, AGAIN))
    for rank in first.keys() & second.keys():
        if not torch.equal(first[rank]["loss"], second[rank]["loss"]):
            return failed("it is not repeatable", f"rank {rank} gives other bits the second time")
    return PASSED if first and second else None
