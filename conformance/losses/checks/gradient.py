"""The ``gradient`` check: each input's gradient is within the tolerance, element by element."""

from conformance.core.declaration import Adapter
from conformance.engine.finding import Finding
from conformance.losses.cases.problem import Problem
from conformance.losses.checks.base import Check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence


class Gradient(Check):
    name, edition = "gradient", 1

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        return problem.differentiates

    def judge(self, evidence: Evidence) -> Finding | None:
        each = evidence.plain_calls.items()
        return rules.worst(rules.of_gradients(evidence, calls, variant) for variant, calls in each)
