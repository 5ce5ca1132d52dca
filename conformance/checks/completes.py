"""The ``completes`` check: every rank finishes with no exception, crash or hang, and leaves global state as it was."""

from conformance.checks.base import Check
from conformance.judge import rules
from conformance.judge.evidence import Evidence
from conformance.judge.finding import PASSED, Finding, failed


class Completes(Check):
    name, edition = "completes", 1

    def judge(self, evidence: Evidence) -> Finding:
        for scenario, outcome in evidence.shared_outcomes.items():
            if outcome.lost:
                return rules.unfinished(outcome)
            for rank, leak in outcome.leaks.items():
                return failed(leak, f"rank {rank} {leak}", "side_effect")
            if outcome.finished or scenario.may_raise:
                continue
            if outcome.refused and (exotic := evidence.case.problem.exotic):
                return Finding("unsupported", f"refuses {exotic}: {outcome.errors[0].summary.splitlines()[0]}")
            return rules.unfinished(outcome)
        return PASSED
