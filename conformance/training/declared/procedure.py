"""The calls of a declared step that one case makes.

1. The oracle gives the right loss and first gradient, unless the step is its own reference.
2. The step runs on one rank with one micro-batch, and then split, in lockstep with that. The loss's gradient is scaled
   so that no clip takes effect.
3. In some cases both run again with a large gradient, which tests the clip.
"""

import functools
import math
from collections.abc import Callable

from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.training.declared import checks, clipping, trials
from conformance.training.declared.checks import CHECKS, CaseEvidence
from conformance.training.declared.clipping import Clip
from conformance.training.declared.runs import NoEvidence, Run, Runs
from conformance.training.declared.trials import Reference, Trial
from conformance.training.judge import Undecided
from conformance.training.judge.noise import LOOSEST

_SMALL = 2.0**-20  # which leaves even a sum over tokens below a low threshold
_ALONE = "on one rank with one micro-batch"


def gather(runs: Runs) -> CaseEvidence:
    """Make the case's calls. Raises ``NoEvidence`` or ``Undecided`` if there is nothing to compare."""
    evidence, why_wrong = _against_itself(runs) if runs.trainer.reference == "self" else _against_the_oracle(runs)
    if all(trial.is_gradient_right for trial in evidence.trials) and runs.recipe.step.tests_clip and runs.can_run:
        evidence.why_no_clip = _test_the_clip(runs, evidence, why_wrong)
    return evidence


def _against_the_oracle(runs: Runs) -> tuple[CaseEvidence, Callable[[], str]]:
    """Return the evidence, and a function that says so if the step is wrong on one rank, and so is no reference."""
    exact, alone = runs.side_by_side(runs.oracle, functools.partial(_alone, runs, _SMALL))
    oracle = Reference(exact, "the reference", functools.partial(runs.oracle, False), is_exact=True)
    if why := _unfit(exact):
        raise NoEvidence(dict.fromkeys(CHECKS, Finding("skipped", f"the reference {why} here")), exact.outcome)
    trial = _trial(runs, _SMALL, alone, oracle)
    if probe := _better_probe(runs, trial, oracle):
        alone = _alone(runs, probe)
        trial = _trial(runs, probe, alone, oracle)

    def why_wrong() -> str:
        if isinstance(alone, str) or trial.error > 1:
            return ""
        by_itself = Trial(alone.run, None)
        trials.compare_first(runs, by_itself, oracle)
        return f"{_ALONE}, its gradient is wrong" if by_itself.error > 1 else ""

    trials.compare_steps(runs, trial, why_wrong)
    return CaseEvidence(runs.trainer, runs.case, [trial]), why_wrong


def _better_probe(runs: Runs, small: Trial, oracle: Reference) -> float | None:
    """Return a larger scale, if a step is wrong mainly because its gradient was made small.

    A term that is added to ``.grad`` by hand does not shrink with the loss's gradient, and fp16 underflows.
    """
    outcome, max_norm = small.got.outcome, runs.trainer.max_norm
    if small.error <= 1 or outcome.lost or outcome.stranded or not runs.can_run:
        return None
    probe = clipping.probe_for(min(oracle.run.norm, (max_norm or math.inf) / 2), oracle.run.norm)
    error = _trial(runs, probe, "", oracle).error
    if error > 1 and error >= small.error / 100:
        return None
    is_repeatable = _trial(runs, _SMALL, "", oracle).error > 1  # or a second call would excuse a stale cache
    return probe if is_repeatable else None


def _against_itself(runs: Runs) -> tuple[CaseEvidence, Callable[[], str]]:
    """Compare the gradient at its own size, and if a clip takes effect there and would hide a factor, also below it."""
    alone = _reference(runs, 1.0)
    run = alone.run
    if run.refusal:
        raise Undecided(run.refusal)
    if not run.steps:
        raise NoEvidence({"completes": checks.ending(run.outcome).during(_ALONE)}, run.outcome)
    not_finite = failed("the gradient is not finite", "the gradient has a NaN or an infinity")
    if failure := checks.lacks_gradients(run) or (None if math.isfinite(run.norm) else not_finite):
        raise NoEvidence({"completes": PASSED, "gradient": failure.during(_ALONE)}, run.outcome)
    if why := _unfit(run):
        raise NoEvidence(dict.fromkeys(CHECKS, Finding("skipped", f"{alone.who} {why} here")), run.outcome)
    found = [_trial(runs, 1.0, alone, alone)]
    small = _alone(runs, _SMALL) if found[0].error <= 1 and runs.can_run else ""
    if isinstance(small, Reference) and not math.isclose(unclipped := small.run.norm / _SMALL, run.norm, rel_tol=1e-3):
        probe = clipping.probe_for(run.norm / 16, unclipped)
        if isinstance(below := _alone(runs, probe), Reference):
            found.append(_trial(runs, probe, below, below))
    for trial in found:
        trials.compare_steps(runs, trial, with_updates=trial is found[0])
    return CaseEvidence(runs.trainer, runs.case, found), str


def _test_the_clip(runs: Runs, evidence: CaseEvidence, why_wrong: Callable[[], str]) -> str:
    """Add a call with a large gradient to the evidence. If there is no clip to judge in it, return why."""
    usual, max_norm = evidence.trials[-1], runs.trainer.max_norm
    assert usual.first
    probe = clipping.large_probe(usual.first, max_norm)
    alone = _alone(runs, probe) if usual.alone else ""

    def is_thrown_away(run: Run) -> bool:  # as by a step that skips spikes
        return bool(run.steps) and (run.optimizer_steps < usual.got.optimizer_steps or run.norm == 0)

    if usual.alone and isinstance(alone, str) and not max_norm:
        return f"with a large gradient, {alone}"
    reference = alone if isinstance(alone, Reference) else None
    trial = Trial(runs.split(probe, reference.run if reference else None), reference)
    if is_thrown_away(trial.got) and (reference is None or is_thrown_away(reference.run)):
        return "it throws a large gradient away"
    trials.compare_steps(runs, trial, why_wrong, with_updates=False, unclipped=usual.first)
    if any(step.looseness > LOOSEST for step in trial.steps):
        return "what is left of a large gradient depends too much on rounding"
    evidence.large = trial
    if trial.got.first:
        evidence.clip = Clip(trial, usual.first)
        if max_norm is None and evidence.clip.is_by_one_norm and runs.can_run:
            evidence.clip.ask_another_batch(runs)
    return ""


def _reference(runs: Runs, probe: float) -> Reference:
    run = runs.alone(probe)
    return Reference(run, f"the trainer, {_ALONE},", functools.partial(runs.alone, probe, run))


def _alone(runs: Runs, probe: float) -> Reference | str:
    """Return the step on one rank as a reference, or why it cannot be one. That is "" if the case is that itself."""
    if not runs.case.is_split:
        return ""
    if why := runs.why_never_alone:
        return f"calls {_ALONE} were {why}"
    alone = _reference(runs, probe)
    why = _unfit(alone.run)
    return f"{_ALONE}, it {why}" if why else alone


def _trial(runs: Runs, probe: float, alone: Reference | str, right: Reference) -> Trial:
    if isinstance(alone, str):
        trial = Trial(runs.split(probe, None), None, why_not_compared=alone)
    else:
        trial = Trial(runs.split(probe, alone.run), alone)
    trials.compare_first(runs, trial, right)
    return trial


def _unfit(run: Run) -> str | None:
    """Say why a run in one process cannot serve as a reference, if it cannot."""
    if not run.steps:
        return f"does not finish: {run.refusal or failures.unfinished(run.outcome).message.splitlines()[0]}"
    return None if 0 < run.norm < math.inf else f"gives a gradient {'that is not finite' if run.norm else 'of 0'}"
