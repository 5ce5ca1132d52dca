"""The ``loss`` check: each returned value has the right type and shape, and is within the tolerance, token by token."""

from dataclasses import replace

import torch

from conformance.cases import patterns
from conformance.cases.tensors import PER_TOKEN
from conformance.checks.base import Check
from conformance.judge import rules
from conformance.judge.evidence import Evidence
from conformance.judge.finding import Finding

NOTICEABLE = 1e-3


class Loss(Check):
    name, edition = "loss", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        each = evidence.plain_calls.items()
        found = rules.worst(rules.of_results(evidence, calls, variant) for variant, calls in each)
        if found and found.status == "passed" and evidence.case.problem.rows == "decades":
            return replace(found, note=_shift_invariance(evidence))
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
