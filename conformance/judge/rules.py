"""Judgements that several checks share."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from conformance.calls.invocation import Call
from conformance.instruments.observation import Outcome
from conformance.judge import describe, diagnosis, spoiled
from conformance.judge.compare import Comparison, same
from conformance.judge.evidence import Evidence, TensorsByRank
from conformance.judge.finding import Finding, failed


def of_results(evidence: Evidence, calls: dict[int, Call], variant: int) -> Finding | None:
    """Judge the type, shape and values of what each rank returned. Return None if a rank has no results."""
    for rank, call in calls.items():
        if call.malformed:
            return failed("a result of the wrong type or shape", f"rank {rank} {call.malformed}")
    return against_the_reference(evidence, evidence.results(calls), variant)


def of_gradients(evidence: Evidence, calls: dict[int, Call], variant: int) -> Finding | None:
    """Judge each rank's gradients, failing if an input got none. Return None if a rank did not finish backward."""
    for rank, call in calls.items():
        for name, value in (call.gradients or {}).items():
            if value is None:
                return failed("no gradient", f"rank {rank}: backward gives the {name} no gradient")
    return against_the_reference(evidence, evidence.gradients(calls), variant)


def against_the_reference(evidence: Evidence, held: TensorsByRank, variant: int) -> Finding | None:
    """Judge the tensors in ``held`` against the reference, adding a likely cause if one fits. None if it is empty."""
    if not held:
        return None
    comparisons = list(evidence.compare(held, variant))
    finding = describe.verdict(evidence, comparisons, variant)
    if evidence.case.problem.non_finite:
        return _swallowed(evidence, comparisons, variant) or finding
    if finding.status == "failed" and (cause := diagnosis.diagnose(evidence, held, comparisons, variant)):
        return finding.because(cause.words, cause.advice)
    return finding


def _swallowed(evidence: Evidence, comparisons: list[Comparison], variant: int) -> Finding | None:
    for (group, name), parts in itertools.groupby(comparisons, lambda part: (part.group, part.spec.name)):
        if found := spoiled.swallowed(evidence.case, evidence.expected(group, variant)[name].value, list(parts)):
            return found
    return None


def differs_from_single_call(
    evidence: Evidence, calls: dict[int, Call], alone: dict[int, Call], variant: int
) -> Finding | None:
    """Return a failure if ``calls`` differ from the same loss's single calls in ``alone``, and otherwise None.

    They may differ by twice the tolerance. Whether ``alone`` is itself right does not matter here.
    """
    for read in (evidence.results, evidence.gradients):
        now, before = read(calls), read(alone)
        if before and not now:
            return failed("a missing result", "a result or a gradient is missing or malformed")
        comparisons = []
        pairs = zip(evidence.compare(now if before else {}, variant), evidence.compare(before, variant), strict=True)
        for new, old in pairs:
            # Two runs that are both right may err in opposite directions, as atomic sums do.
            shares = ((new.got - old.got).abs() / (2 * old.tolerance)).nan_to_num(math.inf, math.inf)
            comparisons.append(replace(new, value=old.got, shares=shares.masked_fill(same(new.got, old.got), 0)))
        if comparisons and (finding := describe.verdict(evidence, comparisons, variant)).status == "failed":
            return finding
    return None


def unfinished(outcome: Outcome) -> Finding:
    """Build the failure for a scenario that did not finish, from its root cause and not its effects on other ranks."""
    if outcome.lost:
        return failed(outcome.lost.cause, outcome.lost.message)
    for rank, error in outcome.errors.items():
        who = "every rank" if len(outcome.errors) == len(outcome.observations) > 1 else f"rank {rank}"
        lines = [f"{who} raised in {error.phase}: {error.summary}", error.traceback]
        if outcome.stranded:
            lines.insert(1, f"rank {outcome.stranded[0]} would hang, waiting for it in a collective")
        return failed(f"{error.kind} at {error.where}", "\n".join(lines))
    violation = outcome.traffic.violations[-1]
    return failed(violation.cause, f"the ranks would hang or exchange garbage: {violation.message}")


def during(circumstance: str, finding: Finding, against: str = "") -> Finding:
    """Add a circumstance, such as "in a second backward", to a finding's message and cause.

    ``against`` names what the values were compared with, if that was not the reference.
    """
    prefix = f"{circumstance}, against {against}" if against else circumstance
    return replace(finding, message=f"{prefix}: {finding.message}", cause=f"{finding.cause} {circumstance}")


def worst(findings: Iterable[Finding | None]) -> Finding | None:
    """Return the finding with the largest ratio of error to tolerance. A finding with no such ratio counts as worst."""
    return max(filter(None, findings), key=lambda f: math.inf if f.share is None else f.share, default=None)
