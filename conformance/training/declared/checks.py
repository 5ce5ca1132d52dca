"""The checks of a declared step. Each is one function under ``@check``, and they run in the order of this file."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from conformance.core.wording import listing
from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.engine.subject import Check
from conformance.ranks.instruments.observation import Outcome
from conformance.training.declared import descent, trials
from conformance.training.declared.batches import IDLE, MASKS
from conformance.training.declared.cases import WHOLE_UPDATES, StepCase
from conformance.training.declared.clipping import Clip
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.evidence import FirstGradient
from conformance.training.declared.runs import Run, gradient_norm
from conformance.training.declared.stepping import RETURN_THEM, StepResult
from conformance.training.declared.trials import Trial
from conformance.training.judge import Undecided, gaps
from conformance.training.judge import checks as step_checks
from conformance.training.judge.evidence import Evidence
from conformance.training.recorder import precision

_LARGE = "with a gradient that is large enough to be clipped"


@dataclass
class CaseEvidence:
    """What a check judges: the calls of a step in one case, each with its references."""

    trainer: Trainer
    case: StepCase
    trials: list[Trial]  # the first is the main one
    large: Trial | None = None  # the call with a large gradient
    clip: Clip | None = None  # and what became of that
    why_no_clip: str = ""
    findings: dict[str, Finding] = field(default_factory=dict)  # of the checks that have run so far

    @property
    def got(self) -> Run:
        return self.trials[0].got

    @property
    def results(self) -> dict[int, StepResult]:
        """What each rank returned in the main call; empty unless all finished."""
        return self.got.results if self.got.steps else {}

    @property
    def outcomes(self) -> list[Outcome]:
        runs = [trial.got for trial in (*self.trials, self.large) if trial]
        return [run.outcome for run in (*runs, self.clip.other_batch if self.clip else None) if run]


Judge = Callable[[CaseEvidence], Finding | None]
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
def completes(evidence: CaseEvidence) -> Finding:
    """Every rank finishes with no exception, crash or hang, and leaves torch's global state as it was."""
    finding = ending(evidence.got.outcome)
    if finding.status == "failed":
        return _with_idle_parts(finding, evidence) if evidence.got.outcome.stranded else finding
    later = [ending(outcome) for outcome in evidence.outcomes]
    later[len(evidence.trials) :] = [finding.during(_LARGE) for finding in later[len(evidence.trials) :]]
    return _newer(*later, _takes_other_steps(evidence.trials[0])) or PASSED


@check()
def loss(evidence: CaseEvidence) -> Finding | None:
    """The loss is right on each rank that returns one."""
    for rank, result in evidence.results.items():
        if result.malformed:
            return failed("a result of the wrong type or shape", f"rank {rank} {result.malformed}")
    losses, right = evidence.got.losses, evidence.trials[0].loss
    if not losses or right is None:
        return None
    if len(evidence.got.steps) > 1 and any(right.share(value) > 1 for value in losses.values()):
        alone = evidence.trials[0].alone  # it may be a later step's loss, or their mean
        if not (alone and alone.run.losses):
            return Finding("skipped", "it is not the first step's loss, and no call on one rank gives another")
        right = replace(right, value=alone.run.losses[0])
    rank = max(losses, key=lambda rank: right.share(losses[rank]))
    share = right.share(losses[rank])
    if share <= 1:
        return Finding("passed", share=share)
    worst = {"tensor": "loss", "rank": rank, "index": [], "got": losses[rank], "expected": right.value}
    finding = failures.wrong_value("loss", "loss", share, worst | {"bound": right.tolerance})
    if not max(losses.values()) - min(losses.values()) <= right.tolerance:
        total = sum(losses.values())
        for how, value in (("sum", total), ("mean", total / len(losses))):
            if right.share(value) <= 1:
                cause = f"each rank returns its own part of the loss, and their {how} is right"
                return finding.because(cause, "reduce it over the ranks before it is logged, or return None")
    return finding


@check()
def gradient(evidence: CaseEvidence) -> Finding | None:
    """At each step, each parameter's gradient is right as its optimizer gets it, whether it is clipped or not."""
    first = evidence.trials[0].first
    if first is None:
        return lacks_gradients(evidence.got) if evidence.results else None
    finding = _first_gradient(first)
    if first.wrong and finding.status == "failed":
        return _with_idle_parts(finding, evidence)
    others = [*filter(None, _other_gradients(evidence))]
    return _newer(finding, *others) or _skip(finding, *others) or finding


@check(edition=WHOLE_UPDATES)
def update(evidence: CaseEvidence) -> Finding | None:
    """Given the same gradient, each parameter changes as it does on one rank, and it goes downhill."""
    trial = evidence.trials[0]
    if not (trial.first and trial.got.optimizer_steps):
        return None
    compared = [_in_step(step_checks.update, step) for step in trial.steps if trial.alone]
    compared += [Finding("skipped", trial.why_not_compared)] if trial.why_not_compared else []
    found = *compared, descent.judge(trial)
    passed = Finding("passed", share=max((finding.share or 0 for finding in compared), default=None))
    return _newer(*found) or _skip(*found) or passed


@check()
def agreement(evidence: CaseEvidence) -> Finding | None:
    """All ranks step or none does, and those that hold the same parameter hold the same gradient and weights."""
    trial = evidence.trials[0]
    if trial.first is None:
        return None
    holders = (rank for rank in trial.first.got.ranks if any(one.is_used for one in rank.parameters))
    by_stepping = {any(one.settings for one in rank.parameters): rank.rank for rank in reversed([*holders])}
    if len(by_stepping) > 1:
        steps, skips = by_stepping[True], by_stepping[False]
        words = f"rank {steps} steps its optimizer and rank {skips} does not, so their weights drift apart"
        return failed("only some ranks step the optimizer", words)
    later = (_in_step(step_checks.agreement, step) for step in trial.steps)
    return _replicas_differ(trial.first) or _newer(step_checks.only_some_step(trial.got.steps), *later) or PASSED


@check()
def collectives(evidence: CaseEvidence) -> Finding | None:
    """The ranks' collectives match, and NCCL accepts them.

    One that is never waited for fails only beside another failure, as a trainer may leave one in flight for its logs.
    """
    violation = failures.broken_collectives([evidence.got.outcome])
    violation = violation or _newer(failures.broken_collectives(evidence.outcomes))
    if violation or not evidence.results:
        return violation
    wrong = (pair for pair in evidence.findings.items() if pair[1].status == "failed")
    editions = [max(CHECKS[name].edition, finding.edition) for name, finding in wrong]
    for rank, result in evidence.results.items():
        if editions and result.never_waited:
            return replace(failures.never_waited(rank, result.never_waited[0]), edition=min(editions))
    return PASSED


def ending(outcome: Outcome) -> Finding:
    """Fail if a rank raised, died, would hang or left global state changed. A hang names each rank's source line."""
    if outcome.finished:
        return failures.leaked([outcome]) or PASSED
    finding, ranks_by_place = failures.unfinished(outcome), defaultdict(list)
    if outcome.stranded and not outcome.errors:
        for rank, log in outcome.payloads.items():
            if log.extra and log.extra.line:
                doing = "waits" if rank in outcome.stranded else "returned"
                ranks_by_place[f"{doing} at {log.extra.line}"].append(str(rank))
    for place, ranks in ranks_by_place.items():
        finding = finding.with_line(f"rank {', '.join(ranks)} {place}")
    return finding


def lacks_gradients(run: Run) -> Finding | None:
    """Return a failure if a finished run has no gradient for the model that it was given; else None."""
    for rank, result in run.results.items():
        if result.mismatch:
            return failed("its parameters are not the model's", f"rank {rank}: {result.mismatch}")
    if run.first:
        return None
    others = [name for step in run.steps for name in step.parameters if step.has_gradient(name)]
    if others:
        message = (
            f"the optimizer trains {listing(dict.fromkeys(others))}, and none of the model's parameters. Train the "
            f"model that is passed in, and add adapters such as LoRA in the model= function. {RETURN_THEM}"
        )
        return failed("its parameters are not the model's", message)
    how = "the optimizer stepped with no gradient for any of the model's parameters"
    if not run.optimizer_steps:
        how = "no torch.optim.Optimizer stepped, and no parameter of the model has a .grad after the step"
    return failed("no gradient", f"{how}: train the model that is passed in, or return (loss, {{name: gradient}})")


def _newer(*findings: Finding | None) -> Finding | None:
    """Return the first failure, dated so that a baseline of an edition without these rules does not gate on it."""
    failure = next((finding for finding in findings if finding and finding.status == "failed"), None)
    return failure and replace(failure, edition=max(failure.edition, WHOLE_UPDATES))


def _skip(*findings: Finding | None) -> Finding | None:
    return next((finding for finding in findings if finding and finding.status == "skipped"), None)


def _in_step(judge: Callable[[Evidence], Finding], step: Evidence) -> Finding:
    try:
        finding = judge(step)
    except Undecided as why:
        return Finding("skipped", str(why))
    is_one_of_several = len(step.candidate) > 1 and finding.status == "failed"
    return replace(finding, message=f"in step {step.number}, {finding.message}") if is_one_of_several else finding


def _with_idle_parts(finding: Finding, evidence: CaseEvidence) -> Finding:
    mask = evidence.case.problem.step.mask
    return finding.with_line(f"in this batch, {MASKS[mask]}") if mask in IDLE else finding


def _first_gradient(first: FirstGradient) -> Finding:
    finding = _in_step(step_checks.gradient, first)
    if finding.status != "failed" or not first.wrong:
        return finding
    if first.noise.precision == "fp32" and first.whole.relative < 2**-5 and (narrow := _narrow_precision(first)):
        finding = finding.with_line(f"it computes or reduces in {narrow}: if it always does, declare dtypes={{'bf16'}}")
    return replace(finding, worst=first.worst_element())


def _narrow_precision(first: FirstGradient) -> str | None:
    """Return a 16-bit precision that a module was seen to run in, or that holds a wrong gradient exactly."""
    wrong = filter(None, (first.got.tensor(name, "gradient") for name in first.wrong))
    seen = trials.precisions(first.candidate) & {"bf16", "fp16"}
    return min(seen) if seen else precision.of_gradients(each.values(each.copies[0]) for each in wrong)


def _other_gradients(evidence: CaseEvidence) -> Iterator[Finding | None]:
    """Judge what the oracle does not give: later steps, other models, and the gradient at other scales."""
    for trial in evidence.trials[1:]:
        finding = _first_gradient(trial.first) if trial.first else None
        yield finding and finding.during("with a gradient that is too small to be clipped")
    for step in (step for trial in evidence.trials for step in trial.beyond_first if step.gradients):
        yield _in_step(step_checks.gradient, step)
    yield _never_applied(evidence.got)
    if evidence.case.problem.step.mask not in IDLE:  # where a step on a part of the batch may have nothing to learn
        for number in (step.number for step in evidence.got.steps[1:] if gradient_norm(step) == 0):
            yield failed("a later step has no gradient", f"in step {number}, the optimizer steps with no gradient")
    for step in (step for step in (evidence.large.steps if evidence.large else ()) if step.gradients):
        yield _in_step(step_checks.gradient, step).during(_LARGE)
    failure = evidence.clip.failure(evidence.trainer.max_norm) if evidence.clip else None
    yield failure and failure.during(_LARGE)


def _never_applied(run: Run) -> Finding | None:
    """Fail if a gradient of the model is never applied. A step that is its own reference does the same on one rank."""
    records = (one for step in run.steps for held in step.parameters.values() for one in held)
    left = {one.name: None for one in records if one.is_passed_over and one.name in run.shapes}
    names = [name for name in left if not any(step.settings(name) for step in run.steps)]
    words = f"{listing(names)} got a gradient, but is in no optimizer: add it to one, or freeze it"
    return failed("the optimizer lacks some parameters", words) if names else None


def _takes_other_steps(trial: Trial) -> Finding | None:
    if trial.alone is None or trial.got.optimizer_steps == trial.alone.run.optimizer_steps:
        return None
    ours, theirs = trial.got.optimizer_steps, trial.alone.run.optimizer_steps
    return failed("another number of steps", f"it takes {ours} step(s), and {theirs} on one rank with one micro-batch")


def _replicas_differ(first: FirstGradient) -> Finding | None:
    size = first.whole.error(0) / first.whole.size
    scale = size if 1 < size < math.inf else 1  # a gradient that is far too large rounds more too
    differing = {}
    for name in first.wrong:
        held = first.got.tensor(name, "gradient")
        found = gaps.disagreement(held) if held else None
        is_alike = found is None or found[0] == found[1]  # the latter are tied weights that were untied
        if found and not is_alike and found[2].peak / first.got.probe > first.bounds[name] * scale:
            differing[name] = found
    for name, (one, other, gap) in differing.items():
        return failed(
            "the replicas differ",
            f"the replicas differ: ranks {one} and {other} hold gradients of {name} that are "
            f"{gap.peak / first.got.probe:.3g} apart, where the largest right element is "
            f"{first.gradients[name].worst.top:.3g}\n"
            f"{len(differing)} of {len(first.gradients)} parameters differ: {listing(differing)}",
        )
    return None
