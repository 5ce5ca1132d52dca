"""The ``completes`` check: every rank finishes with no exception, crash or hang, and leaves global state as it was."""

from conformance.engine.finding import PASSED, Finding
from conformance.losses.checks.base import Check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence


class Completes(Check):
    name, edition = "completes", 1

    def judge(self, evidence: Evidence) -> Finding:
        refusal = None
        for scenario, outcome in evidence.shared_outcomes.items():
            if outcome.finished or (scenario.may_raise and not outcome.lost):
                continue
            if not (outcome.refused and (exotic := evidence.case.problem.exotic)):
                return rules.unfinished(outcome)
            refusal = Finding("unsupported", f"refuses {exotic}: {outcome.errors[0].summary.splitlines()[0]}")
        return rules.leaked(evidence.shared_outcomes.values()) or refusal or PASSED
