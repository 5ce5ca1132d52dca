"""The checks of two commands. Each is one function, and raises ``Undecided`` where it can neither pass nor fail."""

import math
from collections.abc import Callable
from dataclasses import replace

from conformance.core.wording import listing
from conformance.engine.finding import PASSED, Finding, failed
from conformance.report.model import Explanation
from conformance.training.judge import causes, gaps, locating
from conformance.training.judge.evidence import Evidence, weights_after
from conformance.training.judge.locating import how_wrong, percent
from conformance.training.judge.noise import LOOSEST
from conformance.training.judge.rows import SAME_DATA
from conformance.training.parity.commands import Run
from conformance.training.parity.request import Undecided
from conformance.training.recorder.steps import Step


def completes(candidate: Run, reference: Run) -> Finding:
    """The candidate ends well, and each of its ranks takes as many steps as the reference."""
    if candidate.failure:
        message = f"after {candidate.length}, the command {candidate.failure}\n{candidate.last_words}"
        return failed("the command does not end well", message, candidate.severity, candidate.kind)
    uneven = next((step for step in candidate.steps if step.absent), None)
    if uneven:
        message = f"rank {uneven.ranks[0].rank} takes step {uneven.number}, and rank {uneven.absent[0]} does not"
        return failed("only some ranks step the optimizer", message)
    if (len(candidate.steps), candidate.is_cut) != (len(reference.steps), reference.is_cut):
        message = f"it takes {candidate.length}, and the reference {reference.length}\n{candidate.last_words}"
        return failed("another number of steps", message)
    return PASSED


def gradient(evidence: Evidence) -> Finding:
    """Each parameter's gradient, as its optimizer uses it, is the reference's. None is left over from the last step."""
    shares, wrong = evidence.gradient_shares, evidence.wrong
    name = max(shares, key=shares.__getitem__)
    if evidence.tolerance.total > LOOSEST and evidence.whole.relative <= 2 * evidence.tolerance.total:
        raise Undecided(
            f"one rounding in {evidence.noise.precision} changes this model's gradient so much that the tolerance is "
            f"{percent(evidence.tolerance.total)} of it, and a fault could pass. Compare the two in a finer precision"
        )
    if not wrong:
        leftover = causes.leftover(evidence)
        if leftover:
            return _explained(failed(leftover.cause, "the gradient is the reference's, but wrong in both"), leftover)
        return _dropout_differs(evidence) or Finding("passed", share=None if evidence.is_excused else shares[name])
    require_comparable(evidence)
    place = None if evidence.data else locating.locate(evidence)
    rank = evidence.gradients[name].worst.rank
    lines = [
        f"the gradient {how_wrong(evidence.whole)}. {len(wrong)} of {len(shares)} "
        f"parameters are wrong, most of all {name} on rank {rank} ({shares[name]:.2g} x the tolerance)",
        *([place.text] if place else []),
        *_caveats(evidence),
    ]
    module = place.module if place else None
    finding = failed(f"a wrong gradient{f' from {module}' if module else ''}", "\n".join(lines), kind="value")
    return _explained(replace(finding, share=shares[name], module=module), causes.of_gradient(evidence))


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
        return _buffers_differ(evidence) or Finding("passed", share=max(shares.values(), default=0.0))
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


STEP_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (gradient, update, agreement)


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
    return None


def require_comparable(evidence: Evidence) -> None:
    """Raise ``Undecided`` if a wrong gradient may come from something that is no fault."""
    for step in evidence.run[: evidence.number]:
        if isinstance(step.data, str) and step.wrong:
            raise Undecided(_other_data(step))
    got, right = evidence.got, evidence.right
    random_in = {where for rank in (*got.ranks, *right.ranks) for where in rank.random_in}
    is_random = "forward" in random_in and not locating.is_forward_right(evidence)
    place = locating.locate(evidence)
    if not evidence.data and (is_random or ("loss" in random_in and place and place.phase == "loss")):
        raise Undecided(
            f"the {'model' if is_random else 'loss'} draws random numbers, other than in torch's dropout, and the two "
            "commands may draw different ones. Switch that off, or draw them once for the global batch"
        )
    if _is_probe_to_blame(evidence):
        raise Undecided(
            "the gradients differ only in the steps where the loss's gradient is scaled to test clipping. In one "
            "command they are not proportional to it, as when a term is added to .grad by hand, or inside a backward"
        )
    if got.probe != right.probe:
        raise Undecided(
            "only one of the commands calls backward on a loss that is a single number, so clipping cannot be tested "
            "alike in both"
        )


def _is_probe_to_blame(evidence: Evidence) -> bool:
    """Return whether only the scaled steps are wrong, in a way that no constant factor or clip explains."""
    small, plain = evidence.unclipped, [step for step in evidence.run if step.right.probe == 1]
    if not (small and small.wrong and plain) or small.data or any(step.wrong for step in plain):
        return False
    if small.is_off_by_a_factor:
        return any(math.isclose(small.whole.factor, small.right.probe**power, rel_tol=0.05) for power in (1, -1))
    return evidence.run[0] is not small and bool(evidence.run[0].wrong)


def _other_data(step: Evidence) -> str:
    if step.got.overflows != step.right.overflows:
        return (
            f"before step {step.number}, the loss scaler skips {step.got.overflows} step(s) in the candidate and "
            f"{step.right.overflows} in the reference, so that they read other data. Start from a lower scale"
        )
    return f"the candidate reads other data than the reference, first in step {step.number}: {step.data}. {SAME_DATA}"


def _caveats(evidence: Evidence) -> list[str]:
    """Return what could not be made equal in the two runs, and so might be behind a wrong gradient."""
    caveats = []
    if not any(rank.passes for rank in evidence.got.ranks):
        caveats.append("no module was seen to get a batch, so check that both commands read the same data")
    unmatched = [name for rank in evidence.got.ranks for name in rank.unmatched]
    if unmatched:
        caveats.append(f"the reference has no {listing(unmatched)}, which kept the candidate's own values")
    return caveats


def _dropout_differs(evidence: Evidence) -> Finding | None:
    """Fail if one run lacks a rate of dropout that the other has. Compiled code may hide a rate, but not lose one."""
    got, right, first = evidence.got, evidence.right, evidence.run[0]
    if any(rank.redraws_dropout for rank in got.ranks) and not any(rank.redraws_dropout for rank in right.ranks):
        message = (
            "the gradient is right with dropout switched off. With it on, the candidate's backward would run the "
            "forward again with other masks, since it does not restore the random state: see preserve_rng_state"
        )
        return failed("dropout is drawn again in the backward", message)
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


def _buffers_differ(evidence: Evidence) -> Finding | None:
    """Fail if a buffer, such as a running mean, differs though the gradients have been right so far."""
    found = gaps.of_buffers(evidence.got, evidence.right)
    wrong = [name for name, gap in found.items() if gap.relative > evidence.tolerance.buffer(name)]
    if not wrong or any(step.wrong for step in evidence.run[: evidence.number]):
        return None
    message = f"the buffer {wrong[0]} {how_wrong(found[wrong[0]])}\n{len(wrong)} buffer(s) are wrong: {listing(wrong)}"
    return replace(failed("a buffer differs", message, kind="value"), module=locating.owner_of(wrong[0]) or None)


def _explained(finding: Finding, cause: Explanation | None) -> Finding:
    return finding.because(cause.cause, cause.advice, cause.fact) if cause else finding
