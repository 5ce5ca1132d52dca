"""Each returned value has the right type and shape, and is within the bound, token by token."""

from conformance.checks.base import Check
from conformance.judge import findings
from conformance.judge.evidence import Evidence, Finding


class Loss(Check):
    name, edition = "loss", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        each = evidence.plain_calls.items()
        return findings.worst(findings.of_results(evidence, calls, variant) for variant, calls in each)
