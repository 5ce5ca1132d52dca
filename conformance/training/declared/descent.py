"""Whether a step's updates go downhill. No comparison with the same step on one rank can show that."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from conformance.core.wording import listing
from conformance.engine.finding import Finding, failed
from conformance.training.declared.trials import Trial
from conformance.training.judge import gaps
from conformance.training.judge.evidence import Evidence, weights_after


@dataclass(frozen=True)
class _Move:
    """One parameter's change in one step."""

    name: str
    elements: int
    size: float
    cosine: float  # with the gradient, once the parts of both along the weights are taken out, as a decay is there
    should_move: bool  # whether even plain SGD at its rate would change it by many roundings


def judge(trial: Trial) -> Finding | None:
    """Fail if a group of the model's parameters first moves uphill, or none moves. Skip if none should move."""
    moved, due = set[str](), list[str]()
    for step in trial.steps:
        groups: dict[str, list[_Move]] = defaultdict(list)
        for move in filter(None, (_move(step, name) for name in trial.got.shapes if name not in moved)):
            if not math.isfinite(move.size):
                return failed(
                    "the weights are not finite", f"step {step.number} puts a NaN or an infinity in {move.name}"
                )
            due += [move.name] * move.should_move
            groups[str(step.got.settings(move.name))] += [move] if move.size else []
        for group in filter(None, groups.values()):
            moved.update(move.name for move in group)
            elements = sum(move.elements for move in group)
            cosine = sum(move.elements * move.cosine for move in group) / elements
            if cosine > max(0.1, 3 / math.sqrt(elements)):  # which chance would not give
                return _uphill(step, [move.name for move in group], cosine)
    if moved:
        return None
    if due:
        message = f"no weight changes in {len(trial.steps)} step(s), though there is a gradient and a rate above 0"
        advice = ". If its optimizer spends the first step on its state, take two" * (len(trial.steps) == 1)
        return failed("no weight changes", message + advice, kind="value")
    return Finding("skipped", "no step changes a weight, as at a learning rate of 0")


def _uphill(step: Evidence, names: list[str], cosine: float) -> Finding:
    message = f"step {step.number} moves {listing(names)} uphill: the cosine with the gradient is {cosine:.2f}"
    finding = failed("the update goes uphill", message, kind="value")
    settings = step.got.settings(names[0]) or {}
    if settings.get("maximize"):
        return finding.because("the optimizer has maximize=True")
    return finding.because("the learning rate is negative") if settings.get("lr", 0) < 0 else finding


def _move(step: Evidence, name: str) -> _Move | None:
    start, end = step.got.tensor(name, "start"), weights_after(step.candidate, step.number, name)
    gradient, settings = step.right.tensor(name, "gradient"), step.got.settings(name)  # which the optimizer was given
    if not (start and end and gradient and settings and step.got.has_gradient(name)):
        return None
    products = torch.zeros(3, 3, dtype=torch.float64)
    for copy in (copies[0] for copies in start.regions):
        before, given = start.values(copy), gradient.read(copy.region, as_given_to_optimizer=True)
        products += gaps.products(end.read(copy.region) - before, given, before)
    (dd, dg, dw), (_, gg, gw), (_, _, ww) = products.tolist()
    if not math.isfinite(gg):
        return None
    rounding = torch.finfo(start.dtype).eps ** 2 * ww
    across = [dd - dw * dw / ww, dg - dw * gw / ww, gg - gw * gw / ww] if ww else [dd, dg, gg]
    is_telling = across[0] > 4 * rounding and across[2] > 1e-6 * gg
    cosine = across[1] / math.sqrt(across[0] * across[2]) if is_telling else 0.0
    should_move = (settings.get("lr") or 0) ** 2 * min(gg, 1) > 16**2 * rounding
    return _Move(name, math.prod(start.shape), math.sqrt(dd), cosine, should_move)
