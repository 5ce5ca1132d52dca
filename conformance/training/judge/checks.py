"""The checks of one recorded step. Each raises ``Undecided`` where it can neither pass nor fail."""

import math
from dataclasses import replace

from conformance.core.wording import listing, percent
from conformance.engine.finding import PASSED, Finding, failed
from conformance.report.model import Explanation
from conformance.training.judge import Undecided, causes, gaps, locating
from conformance.training.judge.evidence import Evidence, weights_after
from conformance.training.judge.locating import how_wrong
from conformance.training.judge.noise import LOOSEST
from conformance.training.recorder.steps import Step


def gradient(evidence: Evidence) -> Finding:
    """Each parameter's gradient, as its optimizer uses it, is the reference's. None is left over from the last step."""
    shares, wrong = evidence.gradient_shares, evidence.wrong
    name = max(shares, key=shares.__getitem__)
    if evidence.looseness > LOOSEST and evidence.whole.relative <= 2 * evidence.looseness:
        raise Undecided(
            f"one rounding in {evidence.noise.precision} changes this model's gradient so much that the tolerance is "
            f"{percent(evidence.looseness)} of it, and a fault could pass. Use a finer precision"
        )
    if not wrong:
        leftover = causes.leftover(evidence)
        if leftover:
            return _explained(
                failed(leftover.cause, "the gradient is the reference's, but it is wrong in both"), leftover
            )
        return _redraws_dropout(evidence) or Finding("passed", share=None if evidence.is_excused else shares[name])
    cause = causes.of_gradient(evidence)
    place = None if evidence.data or (cause and cause.cause == causes.CLIP) else locating.locate(evidence)
    rank = evidence.gradients[name].worst.rank
    lines = [
        f"the gradient {how_wrong(evidence.whole)}. {len(wrong)} of {len(shares)} "
        f"parameters are wrong, most of all {name} on rank {rank} ({shares[name]:.2g} x the tolerance)",
        *([place.text] if place else []),
    ]
    module = place.module if place else None
    kind = "value" if math.isfinite(evidence.whole.error()) else "non_finite"
    finding = failed(f"a wrong gradient{f' from {module}' if module else ''}", "\n".join(lines), kind=kind)
    return _explained(replace(finding, share=shares[name], module=module), cause)


def update(evidence: Evidence) -> Finding:
    """Given the reference's gradient, each parameter changes as the reference's does, up to the next step."""
    shares = evidence.update_shares
    wrong = [name for name, share in shares.items() if share > 1]
    if not wrong:
        if decay := causes.unseen_decay(evidence):
            return _explained(failed(decay.cause, "the update differs by less than a rounding in each step"), decay)
        for name, noisy in evidence.updates.items():
            if noisy.excess > LOOSEST * noisy.change.size:
                raise Undecided(
                    f"the update of {name} {how_wrong(noisy.change)}, but one rounding of its gradient can do as "
                    "much, so it cannot be judged"
                )
        return Finding("passed", share=max(shares.values(), default=0.0))
    name = max(wrong, key=lambda name: evidence.updates[name].excess)
    gap = evidence.updates[name].change
    given = "given the same gradient" if evidence.right.settings(name) else "though no optimizer steps it"
    message = (
        f"{given}, the update of {name} on rank {gap.rank} {how_wrong(gap)}\n"
        f"{len(wrong)} of {len(shares)} parameters are wrong: {listing(wrong)}"
    )
    module = locating.owner_of(name) or None if len(wrong) < len(shares) else None
    finding = replace(failed("a wrong update", message, kind="value"), share=max(shares.values()), module=module)
    return _explained(finding, causes.of_update(evidence, name))


def agreement(evidence: Evidence) -> Finding:
    """Ranks that hold the same parameter hold the same values: at the start, and after the step."""
    return weights_disagree(evidence.candidate, evidence.number) or PASSED


def weights_disagree(run: list[Step], number: int) -> Finding | None:
    step = run[number - 1]
    moments = {"after the step": {name: weights_after(run, number, name) for name in step.parameters}}
    if number == 1:
        moments = {"at the start": {name: step.tensor(name, "own") for name in step.parameters}} | moments
    for moment, tensors in moments.items():
        differing = {name: gaps.disagreement(tensor) for name, tensor in tensors.items() if tensor}
        found = {name: difference for name, difference in differing.items() if difference}
        for name, (first, second, gap) in found.items():
            who = f"rank {first} holds two copies" if first == second else f"ranks {first} and {second} hold copies"
            message = (
                f"{moment}, {who} of {name} that differ by {gap.error():.2g}, where its norm is {gap.size:.2g}\n"
                f"{len(found)} of {len(tensors)} parameters differ: {listing(found)}"
            )
            return failed(f"the replicas differ {moment}", message, kind="value")
        if moment == "at the start":
            stale = gaps.of_copies(step, "own")
        else:  # as the next step finds them, even in another job
            stale = gaps.of_copies(run[number], "own") if number < len(run) else gaps.of_copies(step, "end")
        for name, gap in stale.items():
            message = (
                f"{moment}, the weights of {name} that rank {gap.rank} computes with differ from the optimizer's by "
                f"{gap.error():.2g}, where their norm is {gap.size:.2g}\n"
                f"{len(stale)} of {len(tensors)} parameters differ: {listing(stale)}"
            )
            return failed(f"the model's weights are not the optimizer's {moment}", message, kind="value")
    return None


def only_some_step(run: list[Step]) -> Finding | None:
    for step in (step for step in run if step.absent):
        message = f"rank {step.ranks[0].rank} takes step {step.number}, and rank {step.absent[0]} does not"
        return failed("only some ranks step the optimizer", message)
    return None


def _redraws_dropout(evidence: Evidence) -> Finding | None:
    ours, theirs = (any(rank.redraws_dropout for rank in step.ranks) for step in (evidence.got, evidence.right))
    if theirs or not ours:
        return None
    message = (
        f"the gradient is right with dropout switched off. With it on, the {evidence.WHO}'s backward would run the "
        "forward again with other masks, since it does not restore the random state: see preserve_rng_state"
    )
    return failed("dropout is drawn again in the backward", message)


def dropout_differs(evidence: Evidence) -> Finding | None:
    """Fail if one run lacks a rate of dropout that the other has. Compiled code may hide a rate, but not lose one."""
    got, right, first = evidence.got, evidence.right, evidence.run[0]
    for step, other, at_first in ((got, right, first.got), (right, got, first.right)):
        is_compiled = any(rank.has_compiled_code for rank in step.ranks)
        if any(rate in at_first.dropout or not is_compiled for rate in other.dropout if rate not in step.dropout):
            message = (
                "the gradient is right with dropout switched off, but the candidate's dropout is "
                f"{got.dropout or 'off'}, and the reference's {right.dropout or 'off'}. If the rates should be equal, "
                "look for a missing train()"
            )
            return failed("dropout differs", message)
    return None


def buffers_differ(evidence: Evidence) -> Finding | None:
    """Fail if a buffer, such as a running mean, differs though the gradients have been right so far."""
    found = gaps.of_buffers(evidence.got, evidence.right)
    wrong = [name for name, gap in found.items() if gap.relative > evidence.tolerance.buffer(name)]
    if not wrong or any(step.wrong for step in evidence.run[: evidence.number]):
        return None
    message = f"the buffer {wrong[0]} {how_wrong(found[wrong[0]])}\n{len(wrong)} buffer(s) are wrong: {listing(wrong)}"
    return replace(failed("a buffer differs", message, kind="value"), module=locating.owner_of(wrong[0]) or None)


def _explained(finding: Finding, cause: Explanation | None) -> Finding:
    if cause and cause.is_vague:  # it describes the error, and is no cause
        return replace(finding.with_line(cause.fact or cause.cause), cause=cause.cause)
    return finding.because(cause.cause, cause.advice, cause.fact) if cause else finding
