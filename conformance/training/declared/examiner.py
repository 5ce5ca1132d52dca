"""In the runner: the runs of one case of a declared step, and its entry in the report.

1. The oracle gives the right loss and first gradient, unless the step is its own reference.
2. The step runs on one rank with one micro-batch, and then split, in lockstep with that. The loss's gradient is made
   too small for any clip.
3. It may run so again with the gradient as it is, since a term that is added by hand does not shrink with it.
4. In some cases it runs so again with a large gradient, which tests the clip.
"""

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace

from conformance.core.settings import Settings
from conformance.engine import failures
from conformance.engine.examiner import Examined, Examiner, plain_torch
from conformance.engine.finding import PASSED, Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.ranks.instruments.observation import IN_THE_STEP
from conformance.ranks.processes.placement import Placement
from conformance.report.model import StepErrors
from conformance.training.declared import checks, clipping, trials
from conformance.training.declared.batches import Recipe
from conformance.training.declared.cases import StepCase
from conformance.training.declared.checks import CHECKS, Evidence
from conformance.training.declared.clipping import Clip
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.runs import NotLoaded, Ranks, Run, Runs
from conformance.training.declared.trials import Reference, Trial
from conformance.training.judge import Undecided
from conformance.training.judge.noise import LOOSEST
from conformance.training.recorder import shards

_SMALL = 2.0**-20  # even for a sum over tokens, and a low threshold
_ALONE = "on one rank with one micro-batch"


class _NoReference(Exception):
    """The case has no reference, and these are its findings."""

    def __init__(self, findings: dict[str, Finding], run: Run) -> None:
        self.examined = Examined(findings, [run.outcome])


class StepExaminer(Examiner[Trainer, StepCase]):
    phases = (IN_THE_STEP,)

    def __init__(self, implementation: Implementation[Trainer], observer: Observer, settings: Settings) -> None:
        super().__init__(implementation, observer, settings)
        self._ranks = Ranks(implementation, observer, settings)

    def close(self, gently: bool) -> None:
        self._ranks.close(gently)

    def observe(self, case: StepCase, seed: int, where: Placement) -> Callable[[], Examined]:
        examined = self._examine(case, seed, where)  # at once, since a tolerance or a cause may need the ranks again
        if _has_wrong_values(examined) and not self._ranks.sketches and self.observer.can_run:
            self._ranks.sketches = True
            located = self._examine(case, seed, where)
            examined = located if _has_wrong_values(located) else examined
        return lambda: examined

    def _examine(self, case: StepCase, seed: int, where: Placement) -> Examined:
        step = case.problem.step
        table = StepErrors(dict(case.mesh), step.micro_batches, step.label, parameters={})
        with tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True) as scratch, plain_torch():
            try:
                examined = _judge(_gather(Runs(self._ranks, case, Recipe.of(case, seed), where, scratch)), table)
            except NotLoaded as error:
                examined = Examined({"completes": failures.unfinished(error.outcome)}, [error.outcome])
            except _NoReference as error:
                examined = error.examined
            except Undecided as why:
                self.observer.add_error(f"{self.implementation.name}: {str(why).splitlines()[0]}")
                examined = Examined(dict.fromkeys(CHECKS, Finding("skipped", str(why))))
        return replace(
            examined, features=case.problem.features, report_fields={"step": table, **examined.report_fields}
        )


def _has_wrong_values(examined: Examined) -> bool:
    finding = examined.findings.get("gradient", PASSED)
    return finding.status == "failed" and finding.share is not None


def _judge(evidence: Evidence, table: StepErrors) -> Examined:
    for name, check in CHECKS.items():
        try:
            finding = check.judge(evidence)
        except Undecided as why:
            finding = Finding("skipped", str(why))
        if finding:
            evidence.findings[name] = finding
    main, updates = evidence.trials[0], dict[str, float]()
    for name, share in (pair for step in main.steps if main.alone for pair in step.update_shares.items()):
        updates[name] = max(share, updates.get(name, 0))
    shares = main.first.gradient_shares if main.first else {}
    table = replace(table, parameters=shares, steps=main.got.optimizer_steps, scope=checks.scope(evidence))
    fields = {"step": table, "layers": {"update": updates} if updates else None}
    return Examined(evidence.findings, evidence.outcomes, main.got.outcome, report_fields=fields)


def _gather(runs: Runs) -> Evidence:
    evidence = _against_itself(runs) if runs.trainer.reference == "self" else _against_the_oracle(runs)
    first = evidence.trials[-1].first
    is_right = all(trial.error <= 1 and not any(step.wrong for step in trial.beyond_first) for trial in evidence.trials)
    if first and is_right and runs.recipe.step.tests_clip and runs.ranks.observer.can_run:
        _test_the_clip(runs, evidence)
    return evidence


def _against_the_oracle(runs: Runs) -> Evidence:
    exact, unsplit = runs.side_by_side(runs.oracle, lambda: _alone(runs, _SMALL) if runs.case.is_split else None)
    oracle = Reference(exact, "the reference", functools.partial(runs.oracle, False), is_exact=True)
    if why := _unfit(oracle.run):
        raise _NoReference(dict.fromkeys(CHECKS, Finding("skipped", f"the reference {why} here")), oracle.run)

    def attempt(probe: float, alone: Reference | None) -> tuple[Trial, str]:
        why = _unfit(alone.run) if alone else None
        return _trial(runs, probe, None if why else alone, oracle), f"{_ALONE}, it {why}" if why else ""

    probe, (trial, why) = _SMALL, attempt(_SMALL, unsplit)
    outcome = trial.got.outcome
    if trial.error > 1 and not (outcome.lost or outcome.stranded) and runs.ranks.observer.can_run:
        plain = _trial(runs, 1.0, None, oracle)
        if plain.error <= 1 or plain.error < trial.error / 100:
            is_repeatable = _trial(runs, _SMALL, None, oracle).error > 1  # or a second call would excuse a stale cache
            if is_repeatable:
                probe, (trial, why) = 1.0, attempt(1.0, unsplit and _alone(runs, 1.0))
    try:
        trials.hold_steps(runs, trial)
        if trial.alone and trial.error <= 1 and trial.differs_from_alone:
            by_itself = Trial(trial.alone.run, None)
            trials.hold_first(runs, by_itself, oracle)
            why = f"{_ALONE}, its gradient is wrong" if by_itself.error > 1 else ""
    except Undecided as randomness:
        why = str(randomness)
    if why and trial.alone:
        trial = _trial(runs, probe, None, oracle)
        trials.hold_steps(runs, trial)
    return Evidence(runs.trainer, runs.case, [trial], why_not_compared=why)


def _against_itself(runs: Runs) -> Evidence:
    """It needs two scales: a clip hides a factor at the usual one, and a term added by hand all else at the small."""
    alone = _alone(runs, 1.0)
    if not alone.run.steps:
        raise _NoReference({"completes": checks.ending([alone.run.outcome]).during(_ALONE)}, alone.run)
    if failure := checks.lacks_gradients(alone.run) or checks.not_finite(_norm(alone.run)):
        raise _NoReference({"completes": PASSED, "gradient": failure.during(_ALONE)}, alone.run)
    if why := _unfit(alone.run):
        raise _NoReference(dict.fromkeys(CHECKS, Finding("skipped", f"{alone.who} {why} here")), alone.run)
    evidence = Evidence(runs.trainer, runs.case, [_trial(runs, 1.0, alone, alone)])
    trials.hold_steps(runs, evidence.trials[0])
    if (
        evidence.trials[0].error <= 1
        and runs.ranks.observer.can_run
        and not _unfit((small := _alone(runs, _SMALL)).run)
    ):
        evidence.trials.append(_trial(runs, _SMALL, small, small))
        trials.hold_steps(runs, evidence.trials[1], has_updates=False)
    return evidence


def _test_the_clip(runs: Runs, evidence: Evidence) -> None:
    usual, max_norm = evidence.trials[-1], runs.trainer.max_norm
    assert usual.first
    probe = clipping.large_probe(usual.first, max_norm)
    alone = _alone(runs, probe) if usual.alone else None
    if alone and (_unfit(alone.run) or alone.run.optimizer_steps < usual.got.optimizer_steps):
        return  # it throws a large gradient away, as a step that skips spikes does
    trial = Trial(runs.split(probe, alone.run if alone else None), alone)
    if trial.got.steps and not alone and trial.got.optimizer_steps < usual.got.optimizer_steps:
        return
    trials.hold_steps(runs, trial, has_updates=False)
    if any(step.looseness > LOOSEST for step in trial.steps):
        return  # a clip by value turns rounding errors into signs
    evidence.large = trial
    if trial.steps:
        trial.steps[0].run.append(usual.first)  # by which a cause knows that the gradient is right where it is small
    if trial.got.first:
        evidence.clip = Clip(trial, usual.first)
        if max_norm is None and evidence.clip.is_by_one_norm and runs.ranks.observer.can_run:
            evidence.clip.ask_another_batch(runs)


def _alone(runs: Runs, probe: float) -> Reference:
    run = runs.alone(probe)
    return Reference(run, f"the trainer, {_ALONE},", functools.partial(runs.alone, probe, run))


def _trial(runs: Runs, probe: float, alone: Reference | None, right: Reference) -> Trial:
    trial = Trial(runs.split(probe, alone.run if alone else None), alone)
    trials.hold_first(runs, trial, right)
    return trial


def _unfit(run: Run) -> str | None:
    """Say why a run in one process cannot serve as a reference, if it cannot."""
    if not run.steps:
        return f"does not finish: {run.refusal or failures.unfinished(run.outcome).message.splitlines()[0]}"
    norm = _norm(run)
    return None if 0 < norm < math.inf else f"gives a gradient {'that is not finite' if norm else 'of 0'}"


def _norm(run: Run) -> float:
    """Return the sum of the norms of the pieces of the first gradient, which is 0 or not finite where that is."""
    first = run.first
    gradients = [first.tensor(name, "gradient") for name in run.shapes] if first else []
    return sum(shards.norm(each.values(copy)) for each in gradients if each for copy in each.copies)
