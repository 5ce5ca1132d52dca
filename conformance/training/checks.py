"""The five checks of a training step. Each takes what the ranks gave, and returns a finding or None."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from conformance.core.wording import distinguishable
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses.judge import rules
from conformance.ranks.instruments.observation import Outcome
from conformance.training.capture import listing
from conformance.training.expected import Expected, dense, largest
from conformance.training.stepping import StepResult

Results = dict[int, StepResult]  # by rank
_LOGGED_DIGITS = 4  # to which trainers round the loss that they log


def completes(outcomes: list[Outcome]) -> Finding:
    """Fail if a rank raised, died, would hang or left global state changed. A hang names each rank's line."""
    for outcome in outcomes:
        if not outcome.finished:
            found = rules.unfinished(outcome)
            lines = _lines(outcome) if outcome.stranded and not outcome.errors else []
            return replace(found, message="\n".join([found.message, *lines]))
    return rules.leaked(outcomes) or PASSED


def _lines(outcome: Outcome) -> list[str]:
    """Return message lines that say at which source line each rank waits in a collective, or returned."""
    ranks = defaultdict(list)
    for rank, log in outcome.payloads.items():
        if log.extra.line:
            ranks[f"{'waits' if rank in outcome.stranded else 'returned'} at {log.extra.line}"].append(str(rank))
    return [f"rank {', '.join(alike)} {where}" for where, alike in ranks.items()]


def collectives(outcomes: list[Outcome], results: Results, is_wrong: bool) -> Finding | None:
    """Return a failure if the ranks' collectives differ or break a rule of NCCL; else a pass, or None without results.

    A collective that is never waited for fails only if ``is_wrong``, meaning that another check failed, since a trainer
    may rightly leave one in flight for its logs.
    """
    if violations := [each for outcome in outcomes for each in outcome.traffic.violations]:
        return rules.of_violations(violations)
    for rank, where in ((rank, line) for rank, each in results.items() for line in each.never_waited if is_wrong):
        words = f"rank {rank} never waits for the collective that it starts at {where}"
        return failed(f"a collective at {where} is never waited for", f"{words}, so it may read its result too early")
    return PASSED if results else None


def usable(results: Results) -> Finding | None:
    """Return a failure if a rank's gradients do not match the model's parameters, or no rank has any; else None."""
    for rank, result in results.items():
        if result.mismatch:
            return failed("its parameters are not the model's", f"rank {rank}: {result.mismatch}")
    if all(gradient is None for result in results.values() for gradient in result.gradients.values()):
        how = "the optimizer stepped with no gradient for any of the model's parameters"
        if not any(result.stepped for result in results.values()):
            how = "no torch.optim.Optimizer stepped, and no parameter of the model has a .grad after the step"
        advice = "train the model that is passed in, in place, or return (loss, {name: gradient})"
        return failed("no gradient", f"{how}: {advice}")
    return None


def finite(result: StepResult) -> Finding | None:
    """Return a failure if a gradient has a NaN or an infinity."""
    if names := [name for name, each in result.gradients.items() if not math.isfinite(largest(dense(each)))]:
        return failed("the gradient is not finite", f"the gradient of {listing(names)} has a NaN or an infinity")
    return None


def optimized(results: Results) -> Finding | None:
    """Return a failure if a parameter has a gradient that no optimizer applies; else None.

    A step that is its own reference leaves the same parameters out on one rank, so no comparison shows that.
    """
    for rank, result in results.items():
        if result.unapplied:
            words = f"rank {rank}: {listing(result.unapplied)} got a gradient, but is in no optimizer"
            found = failed("the optimizer lacks some parameters", f"{words}: add it to one, or freeze it")
            return replace(found, edition=4)
    return None


def gradient(results: Results, expected: Expected) -> tuple[Finding, dict[str, float]]:
    """Compare every rank's gradients with the reference.

    Return the finding, and each parameter's largest error divided by its tolerance.
    """
    errors = {rank: expected.errors(result.gradients) for rank, result in results.items()}
    by_name = {name: max(each[name] for each in errors.values()) for name in expected.tolerances}
    name = max(by_name, key=by_name.__getitem__)
    if (ratio := by_name[name]) <= 1:
        return Finding("passed", share=ratio), by_name
    rank = max(errors, key=lambda rank: errors[rank][name])
    got, right = torch.broadcast_tensors(dense(results[rank].gradients[name]), dense(expected.gradients[name]))
    index = [int(i) for i in np.unravel_index(int((got - right).abs().nan_to_num(math.inf).argmax()), got.shape)]
    values = float(got[*index]), float(right[*index])
    shown = distinguishable(*values)
    wrong = [each for each, error in by_name.items() if error > 1]
    trained = [each for each, right in expected.gradients.items() if right is not None or each in wrong]
    lines = [
        f"rank {rank}, gradient of {name}{index or ''}: got {shown[0]}, expected {shown[1]}{_excess(ratio)}",
        f"{len(wrong)} of {len(trained)} parameters are wrong: {listing(wrong)}",
    ]
    if results[rank].gradients[name] is None:
        lines[0] = f"rank {rank} has no gradient for {name}"
    kind = "wrong values" if math.isfinite(values[0]) else "NaN" if math.isnan(values[0]) else "infinite values"
    record = _record(name, rank, index, *values, expected.tolerances[name])
    return Finding(
        "failed", "\n".join(lines), f"{kind} in the gradients", ratio, record, kinds=_kinds(values[0])
    ), by_name


def loss(results: Results, expected: Expected) -> Finding | None:
    """Compare each rank's returned loss with the reference. Return the finding, or None if there is no loss."""
    for rank, result in results.items():
        if result.malformed:
            return failed("a result of the wrong type or shape", f"rank {rank} {result.malformed}")
    losses = {rank: float(result.loss) for rank, result in results.items() if result.loss is not None}
    if not losses or (right := expected.loss) is None or math.isnan(expected.loss_tolerance):
        return None

    def error(value: float) -> float:
        rounding = 0.5 * 10**-_LOGGED_DIGITS * (value == round(value, _LOGGED_DIGITS))
        return abs(value - right) / (expected.loss_tolerance + rounding) if math.isfinite(value) else math.inf

    rank = max(losses, key=lambda rank: error(losses[rank]))
    if (ratio := error(got := losses[rank])) <= 1:
        return Finding("passed", share=ratio)
    shown = distinguishable(got, right)
    message = f"rank {rank}, loss: got {shown[0]}, expected {shown[1]}{_excess(ratio)}"
    kind = "wrong values" if math.isfinite(got) else "NaN" if math.isnan(got) else "infinite values"
    found = Finding(
        "failed", message, f"{kind} in the loss", ratio, _record("loss", rank, [], got, right, expected.loss_tolerance)
    )
    found = replace(found, kinds=_kinds(got))
    total, are_alike = sum(losses.values()), max(losses.values()) - min(losses.values()) <= expected.loss_tolerance
    for how, value in (("sum", total), ("mean", total / len(losses))) if not are_alike else ():
        if error(value) <= 1:
            cause = f"each rank returns its own part of the loss, and their {how} is right"
            return found.because(cause, "reduce it over the ranks before it is logged, or return None")
    return found


def agreement(results: Results, expected: Expected) -> Finding:
    """Fail unless every rank holds the same whole gradients, within the tolerance, and all or none of them stepped."""
    for rank, result in results.items():
        if result.stepped != results[0].stepped:
            steps, skips = (rank, 0) if result.stepped else (0, rank)
            words = f"rank {steps} steps its optimizer and rank {skips} does not, so their weights drift apart"
            return failed("only some ranks step the optimizer", words)
    for rank, result in results.items():
        gaps = {name: _gap(results[0].gradients[name], each) for name, each in result.gradients.items()}
        # A gradient that is far too large has larger rounding errors too.
        scale = max(1, _largest_finite(result) / max(largest(dense(each)) for each in expected.gradients.values()))
        if differing := [name for name, gap in gaps.items() if gap > scale * expected.tolerances[name]]:
            name = max(differing, key=lambda name: gaps[name] / expected.tolerances[name])
            size = largest(dense(expected.gradients[name]))
            return failed(
                "the replicas differ",
                f"the replicas differ: ranks 0 and {rank} hold gradients of {name} that are {gaps[name]:.3g} apart, "
                f"where the largest right element is {size:.3g}\n"
                f"{len(differing)} of {len(gaps)} parameters differ: {listing(differing)}",
            )
    return PASSED


def _gap(first: torch.Tensor | None, second: torch.Tensor | None) -> float:
    """Return the largest absolute difference of two gradients. None counts as 0, and NaN equals NaN."""
    a, b = torch.broadcast_tensors(dense(first), dense(second))
    return largest((a - b).masked_fill((a == b) | a.isnan() & b.isnan(), 0))


def _largest_finite(result: StepResult) -> float:
    return max(largest(dense(each).nan_to_num(0, 0, 0)) for each in result.gradients.values())


def _kinds(got: float) -> tuple[str, ...]:
    return ("value",) if math.isfinite(got) else ("non_finite",)


def _excess(ratio: float) -> str:
    return f" ({ratio:.3g} x the tolerance)" if math.isfinite(ratio) else ""


def _record(name: str, rank: int, index: list[int], got: float, right: float, tolerance: float) -> dict[str, Any]:
    return {"tensor": name, "rank": rank, "index": index, "got": got, "expected": right, "bound": tolerance}
