"""The checks: plain functions from the evidence to a finding, or to None if there is nothing to judge."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.cases import layouts
from conformance.cases.inputs import bad_token, make
from conformance.judge import describe, diagnosis
from conformance.judge.compare import same
from conformance.judge.evidence import PASSED, Evidence, Finding, Held, failed
from conformance.observation import BAD, INTERLEAVED, ONCE, OTHER, TWICE, WATCHED, Call, Outcome

SOLO_STEPS = (ONCE, OTHER)  # by variant


def judge(evidence: Evidence) -> dict[str, Finding]:
    findings = {name: CHECKS[name](evidence) for name in evidence.case.checks}
    ending = findings["completes"]
    if ending is not None and ending.status == "unsupported":
        # A refusal excuses what did not run. A wrong answer given before it still stands.
        return {name: found if found and found.status == "failed" else ending for name, found in findings.items()}
    return {name: finding for name, finding in findings.items() if finding is not None}


def completes(evidence: Evidence) -> Finding:
    for step, outcome in evidence.outcomes.items():
        if step == WATCHED:
            continue
        if outcome.lost:
            return failed(outcome.lost.cause, outcome.lost.message)
        for rank, leak in outcome.leaks.items():
            return failed(leak, f"rank {rank} {leak}")
        if outcome.finished or step in (INTERLEAVED, TWICE, BAD):  # their own checks judge exceptions
            continue
        if outcome.refused and evidence.case.exotic:
            summary = outcome.errors[0].summary.splitlines()[0]
            return Finding("unsupported", f"refuses {evidence.case.exotic}: {summary}")
        return unfinished(outcome)
    return PASSED


def loss(evidence: Evidence) -> Finding | None:
    findings = []
    for variant, step in enumerate(SOLO_STEPS):
        calls = evidence.calls(step)
        for rank, call in calls.items():
            if call.malformed:
                return failed("a result of the wrong type or shape", f"rank {rank} {call.malformed}")
        if outputs := _outputs(evidence, calls):
            findings.append(_against_the_oracle(evidence, outputs, variant))
    return _worst(findings)


def gradient(evidence: Evidence) -> Finding | None:
    findings = []
    for variant, step in enumerate(SOLO_STEPS):
        calls = evidence.calls(step)
        for rank, call in calls.items():
            for name, value in (call.gradients or {}).items():
                if value is None:
                    return failed("no gradient", f"rank {rank}: backward gives the {name} no gradient")
        if gradients := _gradients(evidence, calls):
            findings.append(_against_the_oracle(evidence, gradients, variant))
    return _worst(findings)


def non_mutation(evidence: Evidence) -> Finding | None:
    for outcome in evidence.outcomes.values():
        for rank, observation in sorted(outcome.observations.items()):
            for change in (change for call in observation.calls for change in call.mutations):
                cause = f"{change.phase} changes the {change.name}"
                return failed(cause, f"rank {rank}: {cause}: {change.detail}")
    return PASSED if evidence.outcomes[ONCE].finished else None


def agreement(evidence: Evidence) -> Finding | None:
    case = evidence.case
    held = [outputs for step in SOLO_STEPS if (outputs := _outputs(evidence, evidence.calls(step)))]
    pairs = [(members[0], rank) for members in case.grouping.members for rank in members[1:]]
    names = [name for name in case.returns if name != "softmax" or case.layout == "mesh"]
    for outputs in held:
        for (first, rank), name in ((pair, name) for pair in pairs for name in names):
            a, b = outputs[first][name].double(), outputs[rank][name].double()
            if not (equal := same(a, b)).all():
                gaps = (a - b).abs().nan_to_num(math.inf).masked_fill(equal, 0)
                at = tuple(int(i) for i in np.unravel_index(int(gaps.argmax()), gaps.shape))
                return failed(
                    f"the ranks hold different values of the {name}",
                    f"{name}{describe.place(case, name, at)}: {float(a[at])!r} on rank {first}, "
                    f"{float(b[at])!r} on rank {rank}\n{int((~equal).sum()):,} of {equal.numel():,} elements differ",
                )
    return PASSED if held else None


def collectives(evidence: Evidence) -> Finding | None:
    for outcome in (outcome for step, outcome in evidence.outcomes.items() if step != WATCHED):
        for violation in outcome.traffic.violations:
            return failed(violation.cause, violation.message)
    return PASSED if evidence.outcomes[ONCE].finished else None


def reuse(evidence: Evidence) -> Finding | None:
    if INTERLEAVED not in evidence.outcomes:
        return None
    together = evidence.outcomes[INTERLEAVED]
    if not together.finished:
        return _prefixed("with two calls in flight", unfinished(together))
    for index, variant in enumerate((0, 1, 0, 1)):
        alone = evidence.calls(SOLO_STEPS[variant])
        if differs := _differs(evidence, evidence.calls(INTERLEAVED, index), alone, variant):
            return _prefixed("with two calls in flight, against each call alone", differs)
    twice = evidence.outcomes.get(TWICE)
    if twice is None:
        return None
    if twice.refused and all(error.phase == "backward" for error in twice.errors.values()):
        return Finding("passed", "a second backward raises")
    if not twice.finished:
        return _prefixed("in a second backward", unfinished(twice))
    if differs := _differs(evidence, evidence.calls(TWICE, 1), evidence.calls(TWICE, 0), 0):
        return _prefixed("in a second backward, against the first", differs)
    return PASSED


def bad_target(evidence: Evidence) -> Finding | None:
    case, outcome = evidence.case, evidence.outcomes.get(BAD)
    if outcome is None:
        return None
    token = tuple(int(i) for i in np.unravel_index(bad_token(case), case.tokens))
    bad = f"class id {int(make(case, evidence.seed, bad=True).target[token])} of {case.real_classes} classes"
    if outcome.lost:
        return failed(f"a bad class id ends in a {outcome.lost.kind}", f"with {bad}: {outcome.lost.message}")
    for rank, call in evidence.calls(BAD).items():
        for name in {"loss", "log_probs"}.intersection(call.outputs or ()):
            values = (call.outputs or {})[name]
            if not math.isnan(value := float(values[token] if values.ndim else values)):
                return failed(
                    "a bad class id passes silently",
                    f"rank {rank}: {bad}{describe.place(case, name, token)} gives the {name} {value:.6g}, "
                    "where it should raise or give NaN",
                )
    # A rank that doesn't hold the token cannot know of it, and has lost no more than a raising peer.
    for rank in outcome.stranded:
        tokens = layouts.holding(case, case.grouping.locate(rank)[1]).tokens
        if not outcome.errors or all(
            i in range(n)[part] for i, n, part in zip(token, case.tokens, tokens, strict=True)
        ):
            return _prefixed(f"with {bad}", replace(unfinished(outcome), cause="only some ranks raise"), cause=False)
    return PASSED


def device(evidence: Evidence) -> Finding | None:
    outcome = evidence.outcomes.get(WATCHED)
    if outcome is None:
        return None
    strays = [(rank, stray) for rank, seen in sorted(outcome.observations.items()) for stray in seen.payload.strays]
    if strays and not (evidence.device != "cpu" and outcome.finished):  # a real GPU has the last word
        rank, stray = min(strays, key=lambda found: found[1].branch is not None)
        origin = f"; it is on the host since {stray.origin}" if stray.origin else ""
        message = f"{stray.what}, at {stray.where}{origin}"
        if stray.branch:
            return Finding("skipped", f"{stray.branch}() branches on the device, so a CPU cannot tell: {message}")
        return failed(f"{stray.what}, at {stray.where}", f"rank {rank} would raise on a GPU: {message}")
    if not evidence.outcomes[ONCE].finished:
        return None
    if not outcome.finished:
        return Finding("skipped", f"it could not be watched: {unfinished(outcome).message.splitlines()[0]}")
    return PASSED


CHECKS: dict[str, Callable[[Evidence], Finding | None]] = {
    check.__name__: check
    for check in (completes, loss, gradient, non_mutation, agreement, collectives, reuse, bad_target, device)
}


def _against_the_oracle(evidence: Evidence, held: Held, variant: int) -> Finding:
    comparisons = list(evidence.compare(held, variant))
    finding = describe.verdict(evidence, comparisons, variant)
    if finding.status == "failed" and (known := diagnosis.diagnose(evidence, held, comparisons, variant)):
        return replace(finding, message=f"{finding.message}\nlikely cause: {known}", cause=known.partition(";")[0])
    return finding


def unfinished(outcome: Outcome) -> Finding:
    """The first cause, and not what the other ranks suffered from it."""
    if outcome.lost:
        return failed(outcome.lost.cause, outcome.lost.message)
    for rank, error in outcome.errors.items():
        who = "every rank" if len(outcome.errors) == len(outcome.observations) > 1 else f"rank {rank}"
        lines = [f"{who} raised in {error.phase}: {error.summary}", error.traceback]
        if outcome.stranded:
            lines.insert(1, f"rank {outcome.stranded[0]} would hang, waiting for it in a collective")
        return failed(f"{error.summary.partition(':')[0]} at {error.where}", "\n".join(lines))
    violation = outcome.traffic.violations[-1]
    return failed(violation.cause, f"the ranks would hang or exchange garbage: {violation.message}")


def _prefixed(prefix: str, finding: Finding, cause: bool = True) -> Finding:
    named = f"{finding.cause} {prefix.partition(',')[0]}" if cause else finding.cause
    return replace(finding, message=f"{prefix}: {finding.message}", cause=named)


def _worst(findings: list[Finding]) -> Finding | None:
    return max(findings, key=lambda finding: finding.share or 0, default=None)


def _outputs(evidence: Evidence, calls: dict[int, Call]) -> Held:
    """Every rank's returned values, or nothing if a rank has none."""
    held = {rank: call.outputs for rank, call in calls.items() if call.outputs}
    return held if len(held) == evidence.case.grouping.world else {}


def _gradients(evidence: Evidence, calls: dict[int, Call]) -> Held:
    held = {
        rank: {name: value for name, value in call.gradients.items() if value is not None}
        for rank, call in calls.items()
        if call.gradients and all(value is not None for value in call.gradients.values())
    }
    return held if len(held) == evidence.case.grouping.world else {}


def _differs(evidence: Evidence, calls: dict[int, Call], alone: dict[int, Call], variant: int) -> Finding | None:
    """Whether ``calls`` stray from the implementation's own results in ``alone``, right or wrong."""
    for read in (_outputs, _gradients):
        now, before = read(evidence, calls), read(evidence, alone)
        if before and not now:
            return failed("a missing result", "a result or a gradient is missing or malformed")
        comparisons = []
        for new, old in zip(
            evidence.compare(now if before else {}, variant), evidence.compare(before, variant), strict=True
        ):
            # Two runs that are both right may err in opposite directions, as atomic sums do.
            shares = ((new.got - old.got).abs() / (2 * old.bound)).nan_to_num(math.inf, math.inf)
            comparisons.append(replace(new, value=old.got, shares=shares.masked_fill(same(new.got, old.got), 0)))
        if comparisons and (finding := describe.verdict(evidence, comparisons, variant)).status == "failed":
            return finding
    return None
