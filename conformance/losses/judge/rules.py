"""Verdicts that several checks share. ``calls`` are by global rank, and ``variant`` numbers their set of inputs."""

import math
from collections.abc import Iterable
from dataclasses import replace

from conformance.core import severities
from conformance.engine.finding import Finding, failed
from conformance.losses.calls.invocation import Call
from conformance.losses.judge import describe, diagnosis, grading, spoiled
from conformance.losses.judge.compare import same
from conformance.losses.judge.evidence import Evidence, TensorsByRank

IMPRECISE = "this is within what a softmax in the input's 16 bits can err by; computing it in fp32 avoids that"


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
    """Judge the ranks' tensors ``held`` against the reference, with a likely cause if one fits. None if it is empty."""
    if not held:
        return None
    comparisons = list(evidence.compare(held, variant))
    finding = describe.verdict(evidence, comparisons, variant)
    if finding.status == "failed":
        finding = replace(finding, severity=grading.of_values(evidence, held, comparisons, variant))
    if evidence.case.problem.non_finite:
        return worst([spoiled.swallowed(evidence, comparisons, variant), finding])
    if finding.status == "passed" or finding.severity != "wrong":
        return finding.with_line(IMPRECISE) if finding.severity == "imprecise" else finding
    found = diagnosis.diagnose(evidence, held, comparisons, variant, finding.cause or "")
    for named in found.fitting[:1] if found else ():
        finding = finding.because(named.cause, named.advice, named.fact)
    return replace(finding, diagnosis=found)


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


def worst(findings: Iterable[Finding | None]) -> Finding | None:
    """Return the gravest failure, or else a pass; among equals, that with the largest error over its tolerance.

    A finding with no such ratio counts as the largest.
    """

    def gravity(finding: Finding) -> tuple[bool, int, float]:
        has_failed, ratio = finding.status == "failed", math.inf if finding.share is None else finding.share
        return has_failed, -severities.order(finding.severity) * has_failed, ratio

    return max(filter(None, findings), key=gravity, default=None)
