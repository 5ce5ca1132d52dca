"""The checks of a training step. Each is one function under ``@check``, and they run in the order of this file."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from conformance.core.wording import listing
from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.engine.subject import Check
from conformance.ranks.instruments.observation import Outcome
from conformance.training.declared import causes
from conformance.training.declared.batches import MASKS, Recipe
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.expected import Expected, dense, largest
from conformance.training.declared.stepping import Results, StepResult

_LOGGED_DIGITS = 4  # to which trainers round the loss that they log


@dataclass(frozen=True)
class Evidence:
    """What a check judges: one training step as the ranks ran it, and the right loss and gradients."""

    trainer: Trainer
    recipe: Recipe
    outcomes: list[Outcome]  # of the step, and of gathering its gradients
    results: Results  # each rank's loss and whole gradients; empty unless every rank finished
    expected: Expected
    run_controls: Callable[[], causes.Controls]  # reruns the step in simpler ways, to find the cause of a failure
    findings: dict[str, Finding] = field(default_factory=dict)  # of the checks that have run so far

    @functools.cached_property
    def errors(self) -> dict[str, float]:
        return gradient_errors(self.results, self.expected)


Judge = Callable[[Evidence], Finding | None]
CHECKS: dict[str, Check] = {}


def check(*, edition: int = 1) -> Callable[[Judge], Judge]:
    """Register a function as a check under its own name. It returns a case's finding, or None if it cannot judge it.

    A new check gives as ``edition`` the release of the suite that adds it, so that older baselines do not gate on it.
    """

    def register(judge: Judge) -> Judge:
        CHECKS[judge.__name__] = Check(judge.__name__, judge, edition)
        return judge

    return register


@check()
def completes(evidence: Evidence) -> Finding:
    """Every rank finishes the step with no exception, crash or hang, and leaves torch's global state as it was."""
    finding, mask = ending(evidence.outcomes), evidence.recipe.step.mask
    if evidence.outcomes[-1].stranded and mask not in ("even", "prompts", "short_rows"):
        return finding.with_line(f"in this batch, {MASKS[mask]}")
    return finding


@check()
def loss(evidence: Evidence) -> Finding | None:
    """The loss is right on each rank that returns one."""
    for rank, result in evidence.results.items():
        if result.malformed:
            return failed("a result of the wrong type or shape", f"rank {rank} {result.malformed}")
    losses = {rank: float(result.loss) for rank, result in evidence.results.items() if result.loss is not None}
    right, tolerance = evidence.expected.loss, evidence.expected.loss_tolerance
    if not losses or right is None or math.isnan(tolerance):
        return None

    def error(value: float) -> float:
        rounding = 0.5 * 10**-_LOGGED_DIGITS * (value == round(value, _LOGGED_DIGITS))
        return abs(value - right) / (tolerance + rounding) if math.isfinite(value) else math.inf

    rank = max(losses, key=lambda rank: error(losses[rank]))
    share = error(losses[rank])
    if share <= 1:
        return Finding("passed", share=share)
    worst = {"tensor": "loss", "rank": rank, "index": [], "got": losses[rank], "expected": right, "bound": tolerance}
    finding = failures.wrong_value("loss", "loss", share, worst)
    if not max(losses.values()) - min(losses.values()) <= tolerance:
        total = sum(losses.values())
        for how, value in (("sum", total), ("mean", total / len(losses))):
            if error(value) <= 1:
                cause = f"each rank returns its own part of the loss, and their {how} is right"
                return finding.because(cause, "reduce it over the ranks before it is logged, or return None")
    return finding


@check()
def gradient(evidence: Evidence) -> Finding | None:
    """Every element of every parameter's gradient is within the tolerance, on every rank."""
    results, expected, errors = evidence.results, evidence.expected, evidence.errors
    if not errors:
        return lacks_gradients(results) if results else None
    name = max(errors, key=errors.__getitem__)
    if errors[name] <= 1:
        unapplied = _never_applied(results) if evidence.trainer.reference == "self" else None
        return unapplied or Finding("passed", share=errors[name])
    rank = max(results, key=lambda rank: expected.errors(results[rank].gradients)[name])
    got, right = torch.broadcast_tensors(dense(results[rank].gradients[name]), dense(expected.gradients[name]))
    index = [int(i) for i in np.unravel_index(int((got - right).abs().nan_to_num(math.inf).argmax()), got.shape)]
    worst = {"tensor": name, "rank": rank, "index": index, "got": float(got[*index]), "expected": float(right[*index])}
    worst["bound"] = expected.tolerances[name]
    finding = failures.wrong_value("gradients", f"gradient of {name}{index or ''}", errors[name], worst)
    if results[rank].gradients[name] is None:
        finding = replace(finding, message=f"rank {rank} has no gradient for {name}")
    wrong = [parameter for parameter, error in errors.items() if error > 1]
    trained = {parameter for parameter, values in expected.gradients.items() if values is not None}.union(wrong)
    finding = finding.with_line(f"{len(wrong)} of {len(trained)} parameters are wrong: {listing(wrong)}")
    counts_tokens = evidence.trainer.reference == "next_token" and evidence.trainer.batch is None
    failure = causes.Failure(results, expected, evidence.recipe, evidence.run_controls(), counts_tokens)
    disagreement = agreement(evidence) or PASSED
    return causes.explain(finding, failure, replicas_agree=disagreement.cause != "the replicas differ")


@check()
def agreement(evidence: Evidence) -> Finding | None:
    """Every rank holds the same whole gradients, within the tolerance, and all or none of them step their optimizer."""
    results, expected = evidence.results, evidence.expected
    if not evidence.errors:
        return None
    for rank, result in results.items():
        if result.stepped != results[0].stepped:
            steps, skips = (rank, 0) if result.stepped else (0, rank)
            words = f"rank {steps} steps its optimizer and rank {skips} does not, so their weights drift apart"
            return failed("only some ranks step the optimizer", words)
    right_size = max(largest(dense(values)) for values in expected.gradients.values())
    for rank, result in results.items():
        gaps = {name: _gap(results[0].gradients[name], values) for name, values in result.gradients.items()}
        # A gradient that is far too large has larger rounding errors too.
        own_size = max(largest(dense(values).nan_to_num(0, 0, 0)) for values in result.gradients.values())
        differing = [
            name for name, gap in gaps.items() if gap > max(1, own_size / right_size) * expected.tolerances[name]
        ]
        if differing:
            name = max(differing, key=lambda name: gaps[name] / expected.tolerances[name])
            return failed(
                "the replicas differ",
                f"the replicas differ: ranks 0 and {rank} hold gradients of {name} that are {gaps[name]:.3g} apart, "
                f"where the largest right element is {largest(dense(expected.gradients[name])):.3g}\n"
                f"{len(differing)} of {len(gaps)} parameters differ: {listing(differing)}",
            )
    return PASSED


@check()
def collectives(evidence: Evidence) -> Finding | None:
    """The ranks' collectives match, and NCCL accepts them.

    One that is never waited for fails only beside another failure, as a trainer may leave one in flight for its logs.
    """
    violation = failures.broken_collectives(evidence.outcomes)
    if violation or not evidence.results:
        return violation
    is_wrong = any(finding.status == "failed" for finding in evidence.findings.values())
    for rank, result in evidence.results.items():
        if is_wrong and result.never_waited:
            return failures.never_waited(rank, result.never_waited[0])
    return PASSED


def ending(outcomes: list[Outcome]) -> Finding:
    """Fail if a rank raised, died, would hang or left global state changed. A hang names each rank's source line."""
    outcome = next((outcome for outcome in outcomes if not outcome.finished), None)
    if outcome is None:
        return failures.leaked(outcomes) or PASSED
    finding, ranks_by_place = failures.unfinished(outcome), defaultdict(list)
    if outcome.stranded and not outcome.errors:
        for rank, log in outcome.payloads.items():
            if log.extra.line:
                doing = "waits" if rank in outcome.stranded else "returned"
                ranks_by_place[f"{doing} at {log.extra.line}"].append(str(rank))
    for place, ranks in ranks_by_place.items():
        finding = finding.with_line(f"rank {', '.join(ranks)} {place}")
    return finding


def gradient_errors(results: Results, expected: Expected) -> dict[str, float]:
    """Return each parameter's largest gradient error on any rank, over its tolerance; {} if there are no gradients."""
    if not results or lacks_gradients(results):
        return {}
    by_rank = [expected.errors(result.gradients) for result in results.values()]
    return {name: max(errors[name] for errors in by_rank) for name in expected.tolerances}


def lacks_gradients(results: Results) -> Finding | None:
    """Return a failure if a rank's gradients do not match the model's parameters, or no rank has any; else None."""
    for rank, result in results.items():
        if result.mismatch:
            return failed("its parameters are not the model's", f"rank {rank}: {result.mismatch}")
    if all(values is None for result in results.values() for values in result.gradients.values()):
        how = "the optimizer stepped with no gradient for any of the model's parameters"
        if not any(result.stepped for result in results.values()):
            how = "no torch.optim.Optimizer stepped, and no parameter of the model has a .grad after the step"
        advice = "train the model that is passed in, in place, or return (loss, {name: gradient})"
        return failed("no gradient", f"{how}: {advice}")
    return None


def not_finite(result: StepResult) -> Finding | None:
    """Return a failure if a gradient has a NaN or an infinity, and otherwise None."""
    names = [name for name, values in result.gradients.items() if not math.isfinite(largest(dense(values)))]
    if not names:
        return None
    return failed("the gradient is not finite", f"the gradient of {listing(names)} has a NaN or an infinity")


def _never_applied(results: Results) -> Finding | None:
    """Return a failure if a parameter has a gradient that no optimizer applies; else None.

    A step that is its own reference leaves the same parameters out on one rank, so no comparison shows that.
    """
    for rank, result in results.items():
        if result.unapplied:
            words = f"rank {rank}: {listing(result.unapplied)} got a gradient, but is in no optimizer"
            found = failed("the optimizer lacks some parameters", f"{words}: add it to one, or freeze it")
            return replace(found, edition=4)
    return None


def _gap(first: torch.Tensor | None, second: torch.Tensor | None) -> float:
    """Return the largest absolute difference of two gradients. None counts as 0, and NaN equals NaN."""
    a, b = torch.broadcast_tensors(dense(first), dense(second))
    return largest((a - b).masked_fill((a == b) | a.isnan() & b.isnan(), 0))
