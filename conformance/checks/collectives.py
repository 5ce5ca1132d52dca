"""All ranks issue the same collectives, within the given group, in a form that NCCL accepts."""

from conformance.calling.stage import ONCE
from conformance.checks.base import Check
from conformance.judge.evidence import PASSED, Evidence, Finding


class Collectives(Check):
    name, edition = "collectives", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        violations = [each for outcome in evidence.in_earnest.values() for each in outcome.traffic.violations]
        if violations:
            first = min(violations, key=lambda violation: violation.edition)
            return Finding("failed", first.message, first.cause, edition=first.edition)
        return PASSED if evidence.outcomes[ONCE].finished else None
