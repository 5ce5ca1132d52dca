"""The ``collectives`` check: all ranks issue the same collectives, and wait for each.

The collectives must also stay within the given group, and have a form that NCCL accepts.
"""

from conformance.engine.finding import PASSED, Finding
from conformance.losses.calls.caller import ONCE
from conformance.losses.checks.base import Check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence


class Collectives(Check):
    name, edition = "collectives", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        violations = [each for outcome in evidence.shared_outcomes.values() for each in outcome.traffic.violations]
        if violations:
            return rules.of_violations(violations)
        for outcome in evidence.shared_outcomes.values():
            for rank, where in ((r, line) for r, log in outcome.payloads.items() for line in log.never_waited):
                words = (
                    f"rank {rank} never waits for the collective that it starts at {where}, "
                    "so its result may be read before it is written"
                )
                return Finding("failed", words, f"a collective at {where} is never waited for", edition=2)
        return PASSED if evidence.outcomes[ONCE].finished else None
