"""Why a gradient or an update is wrong. A cause is named only where the numbers prove it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from conformance.core.wording import listing
from conformance.report.model import Explanation
from conformance.training.judge import gaps, locating
from conformance.training.judge.evidence import Evidence, weights_after
from conformance.training.judge.traces import RowWeight

CLIP = "the clip's norm or threshold differs"
# The parts of a batch that may each take a mean by themselves.
_PARTS: dict[str, Callable[[RowWeight], Hashable]] = {
    "rank": lambda row: row.rank,
    "micro-batch": lambda row: (row.rank, row.micro_batch),
    "micro-batch of all ranks together": lambda row: row.micro_batch,
    "row": lambda row: (row.rank, row.micro_batch, row.row),
}
# Settings that choose between implementations of one formula, and the recorder's own entries.
_IMMATERIAL = {"foreach", "fused", "capturable", "differentiable", "initial_lr", "has_state", "state_steps"}


def of_gradient(evidence: Evidence) -> Explanation | None:
    rules = (leftover, _rows, _missing, _not_finite, _clipped, _replicas_differ, _mean_of_means, _known, _scaled)
    return next(filter(None, (rule(evidence) for rule in rules)), None)


def leftover(evidence: Evidence) -> Explanation | None:
    for who, step in ((evidence.WHO, evidence.got), ("reference", evidence.right)):
        names = [name for name, held in step.parameters.items() if any(one.has_leftover for one in held)]
        if names:
            cause = "a gradient is left over from the step before"
            fact = f"the {who} adds to the gradient of {listing(names)} that is left over from the step before"
            return Explanation(cause, fact, "call zero_grad after each step")
    return None


def _rows(evidence: Evidence) -> Explanation | None:
    return evidence.data if isinstance(evidence.data, Explanation) else None


def _missing(evidence: Evidence) -> Explanation | None:
    got, wrong = evidence.got, evidence.wrong
    unheld = [name for name in wrong if got.tensor(name, "gradient") is None]
    if unheld:
        return Explanation("the optimizer lacks some parameters", f"no optimizer steps {listing(unheld)}")
    unreached = [name for name in wrong if not got.has_gradient(name)]
    if unreached:
        return Explanation("some parameters get no gradient", f"no gradient reaches {listing(unreached)}")
    extra = [name for name in wrong if not evidence.right.has_gradient(name)]
    if extra:
        return Explanation("more parameters are trained", f"the reference does not train {listing(extra)}")
    return None


def _not_finite(evidence: Evidence) -> Explanation | None:
    found = Explanation("the gradient has a NaN or an infinity", is_vague=True)
    return found if math.isinf(evidence.whole.error()) else None


def _clipped(evidence: Evidence) -> Explanation | None:
    """Return a cause if the small gradient is right, the large one is not, and each shard here is only scaled."""
    large, small = evidence.run[0], evidence.unclipped
    if not (small and not small.wrong and large.right.probe > 1 and large.wrong):
        return None
    for name, gradient in evidence.gradients.items():
        for gap in (gap for copies in gradient.copies for gap in copies):
            if gap.error(gap.factor) > max(abs(gap.factor), evidence.whole.factor) * evidence.allowed[name]:
                return None
    cause = CLIP
    fact = f"{cause}: the gradient is right when it is too small to be clipped"
    ours, theirs = (norm * evidence.right.probe for norm in (evidence.whole.error(0), evidence.whole.size))
    if not evidence.is_off_by_a_factor:
        return Explanation(
            cause, f"{fact}; here its parts are scaled by different factors", "take one norm over them all"
        )
    return Explanation(cause, f"{fact}; here the optimizer gets a norm of {ours:.4g}, and the reference's {theirs:.4g}")


def _replicas_differ(evidence: Evidence) -> Explanation | None:
    for name in sorted(evidence.wrong, key=lambda name: -evidence.gradient_shares[name]):
        ours, theirs = evidence.got.tensor(name, "gradient"), evidence.right.tensor(name, "gradient")
        found = ours and gaps.disagreement(ours)
        if not (ours and theirs and found) or found[2].error() / evidence.got.probe <= evidence.allowed[name]:
            continue
        if found[0] == found[1]:
            return Explanation("tied weights were untied", f"{name} is tied in the reference, and two parameters here")
        fact = f"the replicas differ: ranks {found[0]} and {found[1]} have different gradients of {name}"
        copies = ours.regions[0]
        summed, right = sum(ours.values(copy).float() for copy in copies), theirs.read(copies[0].region)
        for how, count in (("mean", len(copies)), ("sum", 1)):
            gap = gaps.between(summed, right, 1 / (count * evidence.got.probe), 1 / evidence.right.probe)  # type: ignore[arg-type]
            if gap.error() <= evidence.allowed[name]:
                return Explanation("the replicas differ", f"{fact}, whose {how} is right", "sync it before the step")
        return Explanation("the replicas differ", fact)
    return None


def _mean_of_means(evidence: Evidence) -> Explanation | None:
    """Return a cause if parts of the batch count in inverse proportion to their numbers of tokens, and those differ."""
    precision = evidence.tolerance.factor
    for part, key in _PARTS.items():
        groups = defaultdict(list)
        for row in evidence.trace.weights:
            groups[key(row)].append(row)
        counts, products = [], []
        for rows in groups.values():
            count, known = sum(row.tokens for row in rows), [row.gap for row in rows if row.gap.rr]
            counts += [count] if known else []
            products += [gap.factor * count for gap in known]
        is_uneven = counts and max(counts) > min(counts) * (1 + 2 * precision)
        if is_uneven and 0 < max(products) <= min(products) * (1 + 2 * precision):
            fact = f"a mean of means: each {part} divides by its own count of tokens ({listing(map(str, counts), 8)})"
            return Explanation("a mean of means", fact, "divide the sums by the count of the whole step")
    return None


def _known(evidence: Evidence) -> Explanation | None:
    return evidence.known_fault()


def _scaled(evidence: Evidence) -> Explanation | None:
    if not evidence.is_off_by_a_factor:
        return None
    fact = f"every gradient is {locating.times(evidence, evidence.whole.factor)}"
    is_vague = not locating.fitting_counts(evidence, evidence.whole.factor)
    return Explanation("every gradient is off by one factor", fact, is_vague=is_vague)


def of_update(evidence: Evidence, name: str) -> Explanation | None:
    """Return the cause of the wrong update of parameter ``name``."""
    rules = (_narrower_weights, _changed_afterwards, _settings_differ)
    return next(filter(None, (rule(evidence, name) for rule in rules)), None)


def unseen_decay(evidence: Evidence) -> Explanation | None:
    """Return the cause if a weight decay differs at so low a rate, as in a warm-up, that the weights cannot show it."""
    for name in evidence.updates:
        ours, theirs = (step.settings(name) or {} for step in (evidence.got, evidence.right))
        decay, right_decay = ours.get("weight_decay"), theirs.get("weight_decay")
        start = evidence.got.tensor(name, "start")
        if start is None or decay is None or right_decay is None or not _differs(decay, right_decay):
            continue
        if 0 < ours.get("lr", 0) * abs(decay - right_decay) < 4 * torch.finfo(start.dtype).eps:
            fact = f"its weight_decay of {name} is {_shown(decay)} where the reference's is {_shown(right_decay)}"
            return Explanation("the optimizer's settings differ", fact)
    return None


def _narrower_weights(evidence: Evidence, name: str) -> Explanation | None:
    starts = (step.tensor(name, "start") for step in (evidence.got, evidence.right))
    ours, theirs = (start.dtype for start in starts if start)
    if ours == theirs:
        return None
    return Explanation("the weights have another dtype", f"it keeps {name} in {ours}, and the reference in {theirs}")


def _changed_afterwards(evidence: Evidence, name: str) -> Explanation | None:
    """Return a cause if the optimizer's own result is right, and the weights change before the next step."""
    got, right = evidence.got, evidence.right
    ours, theirs, start = got.tensor(name, "stepped"), right.tensor(name, "stepped"), right.tensor(name, "start")
    after = weights_after(evidence.candidate, evidence.number, name)
    if not (ours and theirs and start and after) or after.contents <= ours.contents or gaps.disagreement(after):
        return None
    gap = gaps.of_update(ours, theirs, start, right.optimizer_precision(name))
    if evidence.tolerance.update_share(name, gap) > 1:
        return None
    following = evidence.candidate[evidence.number : evidence.number + 1]
    if following and following[0].ranks[0].is_first_of_job:
        cause = "the weights are not restored on resuming"
        return Explanation(
            cause, f"{cause}: the optimizer's result is right, but the next job starts from other values"
        )
    cause = "the weights change after the optimizer's step"
    return Explanation(cause, f"{cause}, whose own result is right")


def _settings_differ(evidence: Evidence, name: str) -> Explanation | None:
    gap, theirs = evidence.updates[name].change, evidence.right.settings(name)
    ours = evidence.got.settings(name, gap.rank)
    if not (ours and theirs):
        return None
    if theirs["has_state"] and not ours["has_state"]:
        cause = "the optimizer's state is lost"
        return Explanation(
            cause, f"{cause}: it has none for {name}{' after resuming' * evidence.got.ranks[0].is_first_of_job}"
        )
    differing = [key for key in theirs if key not in _IMMATERIAL and key in ours and _differs(ours[key], theirs[key])]
    if ours["state_steps"] and theirs["state_steps"] and ours["state_steps"] != theirs["state_steps"]:
        differing.append("state_steps")
    words = {"lr": "learning rate", "state_steps": "count of earlier steps"}
    facts = ", ".join(
        f"its {words.get(key, key)} is {_shown(ours[key])} where the reference's is {_shown(theirs[key])}"
        for key in differing
    )
    if differing == ["lr"]:
        is_proportional = not theirs["lr"] or math.isclose(
            gap.factor, ours["lr"] / theirs["lr"], rel_tol=0.05, abs_tol=1e-3
        )
        return Explanation("the learning rate differs", facts) if is_proportional else None
    return Explanation("the optimizer's settings differ", facts) if differing else None


def _differs(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return not math.isclose(ours, theirs, rel_tol=1e-6)
    return ours != theirs


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
