"""The ``loss`` check: each returned value has the right type and shape, and is within the tolerance, token by token."""

from dataclasses import replace

import torch

from conformance.engine.finding import Finding
from conformance.losses.cases import patterns
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.tensors import PER_TOKEN
from conformance.losses.checks.base import Check
from conformance.losses.judge import grading, rules
from conformance.losses.judge.evidence import Evidence

NOTICEABLE = 1e-3


class Loss(Check):
    name, edition = "loss", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        each = evidence.plain_calls.items()
        found = rules.worst(rules.of_results(evidence, calls, variant) for variant, calls in each)
        if found and found.status == "passed" and evidence.case.problem.rows == "decades":
            return replace(found, note=_shift_invariance(evidence))
        if found and found.status == "passed" and Tag.PRECISION in evidence.case.problem.tags:
            return replace(found, note=_precision(evidence))
        return found


def _shift_invariance(evidence: Evidence) -> str | None:
    """Return a note with the smallest offset of the logits that moves a result by more than ``NOTICEABLE``, or None.

    The tolerance allows for rounding ``max + log(sum)``, as good kernels do. The note tells what that rounding costs.
    """
    offsets = []
    for part in evidence.compare(evidence.results(evidence.plain_calls[0]), 0):
        if part.spec.axes == PER_TOKEN:
            shift = torch.from_numpy(patterns.decades(evidence.case.partition.count)).view(evidence.case.tokens)
            offsets += shift[part.region][(part.got - part.value).abs() > NOTICEABLE].tolist()
    words = f"its results move by more than {NOTICEABLE:g} once the logits are shifted by"
    return f"it is not shift-invariant: {words} {min(offsets):.0e} or more" if offsets else None


def _precision(evidence: Evidence) -> str | None:
    """Return a note if the results pass only because PyTorch's own 16-bit error is allowed, and otherwise None."""
    if evidence.judging.strict or not evidence.case.narrow_dtype:
        return None
    calls, strict = evidence.plain_calls[0], grading.strictly(evidence)
    results = list(strict.compare(evidence.results(calls), 0))
    if all(part.share <= 1 for part in (*results, *strict.compare(evidence.gradients(calls), 0))):
        return None
    if any(part.share > 1 for part in evidence.compare(evidence.gradients(calls), 0)):
        return None  # the gradient fails anyway
    error, name = max(
        (float(((p.got - p.value).abs() * (p.shares > 0)).nan_to_num().max()), p.spec.name) for p in results
    )
    return (
        f"in {evidence.case.narrow_dtype} it is only as exact as PyTorch's own 16-bit ops, which the tolerance allows: "
        f"the {name} can be off by {error:.2g}. --strict gates on that"
    )
