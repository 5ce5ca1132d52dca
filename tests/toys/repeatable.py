"""A check: two calls on the same input give the same bits."""

import torch

from conformance.engine.finding import PASSED, failed
from conformance.losses.calls.caller import ONCE, Scenario
from conformance.losses.cases.problem import edition, family
from conformance.losses.checks import CHECKS
from conformance.losses.checks.base import Probe


def call_again(caller):
    caller.call()


AGAIN = Scenario("again", call_again)


class Repeatable(Probe):
    name, edition = "repeatable", 2

    def families(self, adapter):
        return edition(self.edition, family("repeated", probe=self.name))

    def scenarios(self, case):
        return [AGAIN]

    def judge(self, evidence):
        first, second = (evidence.results(evidence.calls(scenario)) for scenario in (ONCE, AGAIN))
        for rank in first.keys() & second.keys():
            if not torch.equal(first[rank]["loss"], second[rank]["loss"]):
                return failed("it is not repeatable", f"rank {rank} gives other bits the second time")
        return PASSED if first and second else None


CHECKS[Repeatable.name] = Repeatable()
