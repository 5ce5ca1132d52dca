"""The checks that judge every case of a loss, from its one plain forward and backward."""

import math
from dataclasses import replace

import numpy as np
import torch

from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses import layouts
from conformance.losses.calls.caller import ONCE
from conformance.losses.cases import patterns
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.tensors import PER_TOKEN, Spec
from conformance.losses.checks.registry import check
from conformance.losses.judge import describe, rules
from conformance.losses.judge.compare import same
from conformance.losses.judge.evidence import Evidence, TensorsByRank

NOTICEABLE = 1e-3


@check(edition=1)
def completes(evidence: Evidence) -> Finding:
    """Every rank finishes with no exception, crash or hang, and leaves torch's global state as it was."""
    refusal, exotic = None, evidence.case.problem.exotic
    for scenario, outcome in evidence.shared_outcomes.items():
        if outcome.finished or (scenario.may_raise and not outcome.lost):
            continue
        if not (outcome.refused and exotic):
            return failures.unfinished(outcome)
        refusal = Finding("unsupported", f"refuses {exotic}: {outcome.errors[0].summary.splitlines()[0]}")
    return failures.leaked(evidence.shared_outcomes.values()) or refusal or PASSED


@check(edition=1)
def loss(evidence: Evidence) -> Finding | None:
    """Each returned value has the right type and shape, and is within the tolerance, token by token."""
    found = rules.worst(rules.of_results(evidence, calls, variant) for variant, calls in evidence.plain_calls.items())
    if found and found.status == "passed" and evidence.case.problem.rows == "decades":
        return replace(found, note=_note_on_shift_invariance(evidence))
    if found and found.status == "passed" and Tag.PRECISION in evidence.case.problem.tags:
        return replace(found, note=_note_on_precision(evidence))
    return found


@check(edition=1, applies=lambda problem, adapter: problem.differentiates)
def gradient(evidence: Evidence) -> Finding | None:
    """Each input's gradient is within the tolerance, element by element."""
    return rules.worst(rules.of_gradients(evidence, calls, variant) for variant, calls in evidence.plain_calls.items())


@check(edition=1)
def non_mutation(evidence: Evidence) -> Finding | None:
    """Each input, the memory around an input that is a view, and the upstream gradient keep their bytes."""
    for outcome in evidence.shared_outcomes.values():
        for rank, log in outcome.payloads.items():
            changes = [change for call in log.calls for change in call.mutations]
            if changes:
                cause = f"{changes[0].phase} changes the {changes[0].name}"
                return failed(cause, f"rank {rank}: {cause}: {changes[0].detail}", "side_effect")
    return PASSED if evidence.outcomes[ONCE].finished else None


@check(edition=1)
def agreement(evidence: Evidence) -> Finding | None:
    """Ranks that return the same part of a result hold exactly the same numbers."""
    case, finding = evidence.case, None
    for results in filter(None, map(evidence.results, evidence.plain_calls.values())):
        finding = PASSED
        for members in case.grouping.members:
            for spec in (evidence.specs[name] for name in case.returns):
                for replicas in layouts.of(case).replicas(case, spec):
                    difference = _first_difference(evidence, results, spec, [members[rank] for rank in replicas])
                    if difference:
                        return failed(f"the ranks hold different values of the {spec.name}", difference)
    return finding


@check(edition=1)
def collectives(evidence: Evidence) -> Finding | None:
    """All ranks issue the same collectives, in the given group and in a form that NCCL accepts, and wait for each."""
    violation = failures.broken_collectives(evidence.shared_outcomes.values())
    if violation:
        return violation
    for outcome in evidence.shared_outcomes.values():
        for rank, log in outcome.payloads.items():
            if log.never_waited:
                return replace(failures.never_waited(rank, log.never_waited[0]), edition=2)
    return PASSED if evidence.outcomes[ONCE].finished else None


def _first_difference(evidence: Evidence, results: TensorsByRank, spec: Spec, ranks: list[int]) -> str | None:
    """Describe how the first of these ranks differs from another in the result ``spec``; None if all are equal."""
    for rank in ranks[1:]:
        first, other = results[ranks[0]][spec.name].double(), results[rank][spec.name].double()
        equal = same(first, other)
        if not equal.all():
            gaps = (first - other).abs().nan_to_num(math.inf).masked_fill(equal, 0)
            at = tuple(int(i) for i in np.unravel_index(int(gaps.argmax()), gaps.shape))
            return (
                f"{spec.name}{describe.place(evidence.case, spec, at)}: {float(first[at])!r} on rank {ranks[0]}, "
                f"{float(other[at])!r} on rank {rank}\n{int((~equal).sum()):,} of {equal.numel():,} elements differ"
            )
    return None


def _note_on_shift_invariance(evidence: Evidence) -> str | None:
    """Return a note with the smallest constant which, added to all logits, moves a result by over 0.001; else None.

    The tolerance allows for rounding ``max + log(sum)``, as good kernels do. The note tells what that rounding costs.
    """
    offsets = []
    for part in evidence.compare(evidence.results(evidence.plain_calls[0]), 0):
        if part.spec.axes == PER_TOKEN:
            shift = torch.from_numpy(patterns.decades(evidence.case.partition.count)).view(evidence.case.tokens)
            offsets += shift[part.region][(part.got - part.value).abs() > NOTICEABLE].tolist()
    words = f"its results move by more than {NOTICEABLE:g} once the logits are shifted by"
    return f"it is not shift-invariant: {words} {min(offsets):.0e} or more" if offsets else None


def _note_on_precision(evidence: Evidence) -> str | None:
    """Return a note if the results pass only because PyTorch's own 16-bit error is allowed, and otherwise None."""
    if evidence.judging.strict or not evidence.case.narrow_dtype:
        return None
    calls, strict = evidence.plain_calls[0], replace(evidence, judging=replace(evidence.judging, strict=True))
    results = list(strict.compare(evidence.results(calls), 0))
    if all(part.share <= 1 for part in (*results, *strict.compare(evidence.gradients(calls), 0))):
        return None
    if any(part.share > 1 for part in evidence.compare(evidence.gradients(calls), 0)):
        return None  # the gradient fails anyway
    gaps = [((part.got - part.value).abs() * (part.shares > 0)).nan_to_num() for part in results]
    error, name = max((float(gap.max()), part.spec.name) for gap, part in zip(gaps, results, strict=True))
    return (
        f"in {evidence.case.narrow_dtype} it is only as exact as PyTorch's own 16-bit ops, which the tolerance allows: "
        f"the {name} can be off by {error:.2g}. --strict gates on that"
    )
