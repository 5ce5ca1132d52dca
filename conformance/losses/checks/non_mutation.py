"""The ``non_mutation`` check: each input, the memory around a view, and the upstream gradient keep their bytes."""

from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses.calls.caller import ONCE
from conformance.losses.checks.base import Check
from conformance.losses.judge.evidence import Evidence


class NonMutation(Check):
    name, edition = "non_mutation", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        for outcome in evidence.shared_outcomes.values():
            for rank, log in outcome.payloads.items():
                for change in (change for call in log.calls for change in call.mutations):
                    cause = f"{change.phase} changes the {change.name}"
                    return failed(cause, f"rank {rank}: {cause}: {change.detail}", "side_effect")
        return PASSED if evidence.outcomes[ONCE].finished else None
