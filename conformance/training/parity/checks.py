"""The checks of two commands: the judge's, once it is sure that the two can be compared."""

import math
from collections.abc import Callable

from conformance.core.wording import listing
from conformance.engine.finding import PASSED, Finding, failed
from conformance.training.judge import Undecided, checks, locating
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.rows import SAME_DATA
from conformance.training.parity.commands import Run


def completes(candidate: Run, reference: Run) -> Finding:
    """The candidate ends well, and each of its ranks takes as many steps as the reference."""
    if candidate.failure:
        message = f"after {candidate.length}, the command {candidate.failure}\n{candidate.last_words}"
        return failed("the command does not end well", message, candidate.severity, candidate.kind)
    if uneven := checks.only_some_step(candidate.steps):
        return uneven
    if (len(candidate.steps), candidate.is_cut) != (len(reference.steps), reference.is_cut):
        message = f"it takes {candidate.length}, and the reference {reference.length}\n{candidate.last_words}"
        return failed("another number of steps", message)
    return PASSED


def gradient(evidence: Evidence) -> Finding:
    finding = checks.gradient(evidence)
    if not evidence.wrong:
        return finding if finding.status == "failed" else checks.dropout_differs(evidence) or finding
    require_comparable(evidence)
    for caveat in _caveats(evidence):
        finding = finding.with_line(caveat)
    return finding


def update(evidence: Evidence) -> Finding:
    finding = checks.update(evidence)
    return finding if finding.status == "failed" else checks.buffers_differ(evidence) or finding


STEP_CHECKS: tuple[Callable[[Evidence], Finding], ...] = (gradient, update, checks.agreement)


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
