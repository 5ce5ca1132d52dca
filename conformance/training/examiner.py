"""In the runner: taking one case of a trainer from its reference to its findings."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from conformance.core.declaration import Trainer
from conformance.core.settings import Settings
from conformance.engine.finding import PASSED, Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.losses.calls.caller import Scenario
from conformance.losses.cases.case import Case
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import plain_torch
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes.local import LocalHost
from conformance.ranks.processes.placement import Placement
from conformance.ranks.processes.pool import Host
from conformance.training import causes, expected, families, reference, stepping
from conformance.training import checks as verdicts
from conformance.training.batches import MASKS, Recipe
from conformance.training.capture import Gradients
from conformance.training.expected import Expected
from conformance.training.hypotheses import Fault
from conformance.training.inputs import UNSEEDED

_ALONE = "on one rank with one micro-batch"


@dataclass(frozen=True)
class Examined:
    """The findings of a case by check, the step's outcomes, and each parameter's largest error over its tolerance."""

    findings: dict[str, Finding]
    outcomes: list[Outcome] = field(default_factory=list)
    parameters: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Setting:
    """The training step under test, the case to run it on, and the back end and devices to use."""

    implementation: Implementation
    case: Case
    where: Placement

    @property
    def trainer(self) -> Trainer:
        assert isinstance(self.implementation.adapter, Trainer)
        return self.implementation.adapter


class Examiner:
    """Runs a training step's cases on the ranks and judges their loss and gradients, caching the reference values."""

    def __init__(self, observer: Observer, host: Host, settings: Settings) -> None:
        self._observer, self._host, self._settings = observer, host, settings
        self._references: dict[tuple[str, Recipe], Expected | Examined] = {}  # the latter if there is none
        self._verdicts: dict[tuple[object, ...], bool | None] = {}
        self._last: tuple[str, int] | None = None

    def examine(
        self,
        implementation: Implementation,
        case: Case,
        seed: int,
        where: Placement,
        upcoming: Callable[[], Iterable[Case]],
    ) -> Examined:
        """Run the training step on one case, compare it with the reference, and return each check's finding.

        ``upcoming()`` gives the run's other cases at this world size, whose references are computed in the same go
        under ``reference="self"``.
        """
        setting, recipe = _Setting(implementation, case, where), Recipe.of(case, seed)
        if self._last != (last := (implementation.name, case.grouping.world)):
            self._last, self._references = last, {}
        if setting.trainer.reference == "self" and (implementation.name, recipe) not in self._references:
            # Changing the number of ranks means new processes, so get all these references at once.
            self._run_alone(setting, [(each, Recipe.of(each, seed)) for each in (case, *upcoming())])
        if isinstance(right := self._reference(setting, recipe), Examined):
            return right
        outcomes, results = self._step(self._observer, setting, recipe, recipe.step.micro_batches)
        if why := _unusable(results, right.checksum):
            return self._cannot_check(setting, why)
        findings, parameters = {"completes": verdicts.completes(outcomes)}, dict[str, float]()
        if results:
            judged, parameters = self._judge(setting, recipe, results, right)
            findings |= judged
        elif outcomes[-1].stranded and recipe.step.mask not in ("even", "prompts", "short_rows"):
            findings["completes"] = findings["completes"].with_line(f"in this batch, {MASKS[recipe.step.mask]}")
        is_wrong = any(each.status == "failed" for each in findings.values())
        if found := verdicts.collectives(outcomes, results, is_wrong):
            findings["collectives"] = found
        return Examined(findings, outcomes, parameters)

    def _judge(
        self, setting: _Setting, recipe: Recipe, results: verdicts.Results, right: Expected
    ) -> tuple[dict[str, Finding], dict[str, float]]:
        """Judge a finished step. Return the findings by check, and each parameter's largest error / tolerance."""
        with plain_torch():
            findings = {"loss": loss} if (loss := verdicts.loss(results, right)) else {}
            if unusable := verdicts.usable(results):
                return findings | {"gradient": unusable}, {}
            gradient, parameters = verdicts.gradient(results, right)
            agreement = verdicts.agreement(results, right)
            self._verdicts[self._key(setting, recipe, recipe.step.micro_batches)] = gradient.status == "passed"
            if gradient.status == "failed":
                agree = agreement.cause != "the replicas differ"
                gradient = causes.explain(gradient, self._failure(setting, recipe, results, right), agree)
            elif setting.trainer.reference == "self":
                gradient = verdicts.optimized(results) or gradient
        return findings | {"gradient": gradient, "agreement": agreement}, parameters

    def _failure(self, setting: _Setting, recipe: Recipe, results: verdicts.Results, right: Expected) -> causes.Failure:
        """Gather the evidence from which ``causes.explain`` diagnoses a wrong gradient, and return it.

        This may rerun the step twice: with equal token counts on every rank and micro-batch, and with one micro-batch.
        """
        trainer, count = setting.trainer, recipe.step.micro_batches
        with_one = count > 1 and (setting.case.grouping.world > 1 or trainer.reference != "self")
        return causes.Failure(
            results,
            right,
            recipe,
            {**setting.case.partition.mesh, "micro_batches": count},
            trainer.reference == "next_token" and trainer.batch is None,
            self._is_right(setting, _even(recipe), count),
            self._is_right(setting, recipe, 1) if with_one else count > 1 or None,
            lambda: self._predictions(setting, recipe),
        )

    def _is_right(self, setting: _Setting, recipe: Recipe, micro_batches: int) -> bool | None:
        """Return whether the step's gradient is right on ``recipe``'s batch with this many micro-batches.

        The step is run unless the answer is cached. Returns None if it cannot be run or judged.
        """
        if (key := self._key(setting, recipe, micro_batches)) not in self._verdicts:
            self._verdicts[key] = None
            if self._can_run() and isinstance(right := self._reference(setting, recipe), Expected):
                _, results = self._step(self._observer, setting, recipe, micro_batches)
                if results and not _unusable(results, right.checksum) and not verdicts.usable(results):
                    self._verdicts[key] = verdicts.gradient(results, right)[0].status == "passed"
        return self._verdicts[key]

    def _key(self, setting: _Setting, recipe: Recipe, micro_batches: int) -> tuple[object, ...]:
        return setting.implementation.name, *setting.case.partition.mesh.values(), recipe, micro_batches

    def _can_run(self) -> bool:
        return self._observer.has_ranks or self._host.can_restart()

    def _predictions(self, setting: _Setting, recipe: Recipe) -> list[tuple[Fault, Gradients]]:
        """Have rank 0 simulate the known faults of a step.

        Return each with its gradients, or [] if that cannot be done.
        """
        if setting.trainer.reference == "self" or not self._can_run():
            return []
        scenarios = [reference.hypothesis_scenario(recipe)]
        (outcome,) = _observe(self._observer, setting, scenarios, recipe)
        found = outcome.payloads[0].extra if outcome.finished else None
        return found if isinstance(found, list) else []

    def _reference(self, setting: _Setting, recipe: Recipe) -> Expected | Examined:
        """Return the reference loss, gradients and tolerances for ``recipe``'s model and batch, cached where possible.

        If they cannot be computed, return an ``Examined`` whose skipped or failed findings say why.
        """
        if (key := (setting.implementation.name, recipe)) in self._references:
            return self._references[key]
        if setting.trainer.reference == "self":
            self._run_alone(setting, [(setting.case, recipe)])
            return self._references[key]
        (outcome,) = _observe(self._observer, setting, [reference.scenario(recipe)], recipe)
        if not outcome.payloads:  # the trainer's import or setup failed
            return Examined({"completes": rules.unfinished(outcome)}, [outcome])
        if outcome.stranded:
            return self._cannot_check(setting, "its reference issues a collective, but must compute in one process")
        if not outcome.finished:
            return self._cannot_check(setting, f"its reference did not finish: {rules.unfinished(outcome).message}")
        runs = outcome.payloads[0].extra
        found = self._cannot_check(setting, runs) if isinstance(runs, str) else self._expect(setting, recipe, runs)
        return self._references.setdefault(key, found)

    def _run_alone(self, setting: _Setting, cases: list[tuple[Case, Recipe]]) -> None:
        """Compute and cache the references under ``reference="self"``, by running the step on one rank and micro-batch.

        This covers each of ``cases``, and its variant with equal token counts.
        """
        host = self._host if self._host.is_local else LocalHost(self._settings)  # a launcher has no world of one
        where, name = host.place(1, {setting.where.device_type}, False), setting.implementation.name
        with contextlib.ExitStack() as stack:
            observer = self._observer
            if host is not self._host:
                stack.callback((observer := Observer(host, self._settings.timeout)).close)
            for case, recipe in [*cases, *((case, _even(recipe)) for case, recipe in cases)]:
                if (name, recipe) not in self._references:
                    alone = _Setting(setting.implementation, families.on_one_rank(case), where)
                    found = self._references[name, recipe] = self._alone(observer, alone, recipe)
                    if isinstance(found, Examined) and any(outcome.lost for outcome in found.outcomes):
                        return

    def _alone(self, observer: Observer, setting: _Setting, recipe: Recipe) -> Expected | Examined:
        """Derive the reference from three one-rank runs of the step: plain, reseeded, and with perturbed weights.

        If they give no usable reference, return the findings that say why.
        """
        runs: list[stepping.StepResult] = []
        for other_seed, nudged in ((False, False), (True, False), (False, True)):
            outcomes, results = self._step(observer, setting, recipe, 1, other_seed, nudged)
            if not results:
                return Examined({"completes": rules.during(_ALONE, verdicts.completes(outcomes))}, outcomes)
            if why := _unusable(results, (runs or [results[0]])[0].checksum):
                return self._cannot_check(setting, why)
            if found := verdicts.usable(results) or verdicts.finite(results[0]):
                return Examined({"completes": PASSED, "gradient": rules.during(_ALONE, found)}, outcomes)
            runs.append(results[0])
        return self._expect(setting, recipe, reference.Runs(runs[0], runs[2], (runs[0], runs[1])))

    def _expect(self, setting: _Setting, recipe: Recipe, runs: reference.Runs) -> Expected | Examined:
        try:
            with plain_torch():
                return expected.from_runs(runs, recipe.dtype, setting.trainer.reference == "self")
        except expected.Unrepeatable as why:
            return self._cannot_check(setting, str(why))
        except expected.NoReference as why:
            return Examined(dict.fromkeys(families.CHECKS, Finding("skipped", str(why))))

    def _cannot_check(self, setting: _Setting, why: str) -> Examined:
        """Return findings that skip every check because of ``why``, and record ``why`` so that the run cannot pass."""
        self._keep_from_passing(setting, why)
        return Examined(dict.fromkeys(families.CHECKS, Finding("skipped", why)))

    def _keep_from_passing(self, setting: _Setting, why: str) -> None:
        problem = f"{setting.implementation.name}: {why.splitlines()[0]}"
        self._observer.problems += [] if problem in self._observer.problems else [problem]

    def _step(
        self,
        observer: Observer,
        setting: _Setting,
        recipe: Recipe,
        micro_batches: int,
        other_seed: bool = False,
        nudged: bool = False,
    ) -> tuple[list[Outcome], verdicts.Results]:
        """Run one training step on the ranks.

        Return the outcomes of the step and of gathering its gradients, and each rank's ``StepResult`` by rank. That
        dict is empty unless every rank finished.
        """
        scenarios = stepping.scenarios(recipe, micro_batches, other_seed, nudged)
        outcomes = _observe(observer, setting, scenarios, recipe)
        if not outcomes[-1].finished:
            return outcomes, {}
        results = {rank: log.extra for rank, log in outcomes[-1].payloads.items()}
        if all(result.is_gathered for result in results.values()):
            return outcomes, results
        for leak in outcomes[-1].leaks.values():  # which --fail-on or a baseline may excuse
            self._keep_from_passing(setting, f"its DTensor gradients could not be judged, since the step {leak}")
        return outcomes, {}


def _observe(observer: Observer, setting: _Setting, scenarios: list[Scenario], recipe: Recipe) -> list[Outcome]:
    return list(observer.observe(setting.implementation, setting.case, scenarios, recipe.seed, setting.where).values())


def _even(recipe: Recipe) -> Recipe:
    """Return ``recipe`` with equal token counts on all ranks and micro-batches, and no tied or frozen weights."""
    return replace(recipe, step=replace(recipe.step, mask="even", tied=False, frozen=False))


def _unusable(results: verdicts.Results, checksum: int) -> str | None:
    """Return why a rank could not build its model or batch, or got other weights than the reference; else None."""
    for result in results.values():
        if result.unusable or result.checksum != checksum:
            return result.unusable or UNSEEDED
    return None
