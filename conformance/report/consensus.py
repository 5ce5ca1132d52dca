"""Keeping a failure's likely cause only if the implementation's other failures bear it out.

One small test case can fit a wrong explanation by chance. Across a run, the true explanation fits most of the failures
on which it can be tried, and a false one fits few.
"""

from collections import Counter
from dataclasses import replace

from conformance.report.model import CaseRun, Explanation, Result


def settle(runs: list[CaseRun]) -> list[CaseRun]:
    """Return ``runs`` with each failure's likely cause chosen by a vote among failures of the same loss and check.

    A cause gains a vote for each failure that it explains, and loses one for each that rules it out. A failure keeps
    the cause with the most votes among those that explain it, or none if that count is not positive. A cause that
    only describes the error (``is_vague``) yields to any other with a positive count.
    """
    votes = Counter[tuple[str, str, str]]()
    for result in (result for run in runs for result in run.results):
        if result.diagnosis:
            votes.update((result.implementation, result.check, fit.cause) for fit in result.diagnosis.fitting)
            votes.subtract((result.implementation, result.check, cause) for cause in result.diagnosis.refuted)
    return [replace(run, results=tuple(_settled(result, votes) for result in run.results)) for run in runs]


def _settled(result: Result, votes: Counter[tuple[str, str, str]]) -> Result:
    """Return ``result`` naming its best-voted cause, or only its symptom if no cause has a positive count of votes."""
    if not (result.diagnosis and result.diagnosis.fitting):
        return result

    def support(explanation: Explanation) -> int:
        return votes[result.implementation, result.check, explanation.cause]

    named = result.diagnosis.fitting[0]
    best = max(result.diagnosis.fitting, key=lambda each: (support(each) > 0 and not each.is_vague, support(each)))
    line, cause = (f"\n{best.line}", best.cause) if support(best) > 0 else ("", result.diagnosis.symptom)
    message = result.message.replace(f"\n{named.line}", line)
    return replace(
        result, message=message, cause=cause if result.cause == named.cause else result.cause, diagnosis=None
    )
