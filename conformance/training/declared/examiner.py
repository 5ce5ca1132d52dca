"""In the runner: getting a training step's reference, running the step, and having the checks judge the two."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from conformance.core.settings import Settings
from conformance.engine import failures
from conformance.engine.examiner import Examined, Examiner, plain_torch
from conformance.engine.finding import PASSED, Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.ranks.instruments.observation import IN_THE_STEP, Outcome
from conformance.ranks.processes.local import LocalHost
from conformance.ranks.processes.placement import Placement
from conformance.report.model import StepErrors
from conformance.training.declared import causes, checks, expected, planning, reference, stepping
from conformance.training.declared.batches import Recipe
from conformance.training.declared.capture import Gradients
from conformance.training.declared.cases import StepCase
from conformance.training.declared.checks import CHECKS, Evidence
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.expected import Expected
from conformance.training.declared.hypotheses import Fault
from conformance.training.declared.inputs import UNSEEDED
from conformance.training.declared.stepping import Results, StepScenario

_ALONE = "on one rank with one micro-batch"


@dataclass(frozen=True)
class _Ranks:
    """Where a training step runs: the ranks of ``observer``, arranged as ``case`` says, on the devices of ``where``."""

    observer: Observer
    case: StepCase
    where: Placement


class StepExaminer(Examiner[Trainer, StepCase]):
    """Runs a training step's cases, and caches their references. ``cases_at(n)`` gives the run's cases on n ranks."""

    phases = (IN_THE_STEP,)

    def __init__(
        self,
        implementation: Implementation[Trainer],
        observer: Observer,
        settings: Settings,
        cases_at: Callable[[int], Iterable[StepCase]],
    ) -> None:
        super().__init__(implementation, observer, settings)
        self._cases_at, self._is_own_reference = cases_at, implementation.declaration.reference == "self"
        self._references: dict[Recipe, Expected | Examined] = {}  # the latter says why there is none
        self._world = 0  # the world size whose references are cached
        self._is_right: dict[tuple[object, ...], bool | None] = {}  # by the mesh, the recipe and the micro-batches

    def observe(self, case: StepCase, seed: int, where: Placement) -> Callable[[], Examined]:
        # Judged at once, since the search for a failure's cause needs the ranks again.
        examined, errors = self._examine(_Ranks(self.observer, case, where), Recipe.of(case, seed))
        step = case.problem.step
        table = StepErrors(dict(case.mesh), micro_batches=step.micro_batches, batch=step.label, parameters=errors)
        main = examined.outcomes[0] if examined.outcomes else None
        return lambda: replace(examined, main=main, features=case.problem.features, report_fields={"step": table})

    def _examine(self, ranks: _Ranks, recipe: Recipe) -> tuple[Examined, dict[str, float]]:
        """Run and judge one case. Also return each parameter's largest gradient error, divided by its tolerance."""
        if self._world != ranks.case.grouping.world:
            self._world, self._references = ranks.case.grouping.world, {}
        if self._is_own_reference and recipe not in self._references:
            # Changing the number of ranks means new processes, so get all these references at once.
            cases = [ranks.case, *self._cases_at(self._world)]
            self._run_alone([(case, Recipe.of(case, recipe.seed)) for case in cases], ranks.where)
        right = self._reference(ranks, recipe)
        if isinstance(right, Examined):
            return right, {}
        outcomes, results = self._step(ranks, recipe, recipe.step.micro_batches)
        why = _why_unusable(results, right.checksum)
        if why:
            return self._cannot_check(why), {}
        controls = functools.partial(self._controls, ranks, recipe)
        evidence = Evidence(self.implementation.declaration, recipe, outcomes, results, right, controls)
        with plain_torch():
            if evidence.errors:
                key = *ranks.case.mesh.values(), recipe, recipe.step.micro_batches
                self._is_right[key] = max(evidence.errors.values()) <= 1
            for name, check in CHECKS.items():
                finding = check.judge(evidence)
                if finding:
                    evidence.findings[name] = finding
        return Examined(evidence.findings, outcomes), evidence.errors

    def _controls(self, ranks: _Ranks, recipe: Recipe) -> causes.Controls:
        """Rerun a step whose gradient is wrong in two simpler ways: with equal token counts, and in one micro-batch."""
        count = recipe.step.micro_batches
        when_even = self._control(ranks, _even(recipe), count)
        if count == 1:
            in_one = None
        elif self._is_own_reference and ranks.case.grouping.world == 1:  # that run is the reference itself
            in_one = True
        else:
            in_one = self._control(ranks, recipe, 1)
        return causes.Controls(ranks.case.mesh, when_even, in_one, functools.partial(self._predictions, ranks, recipe))

    def _control(self, ranks: _Ranks, recipe: Recipe, micro_batches: int) -> bool | None:
        """Return whether the step's gradient is right on ``recipe``'s batch with this many micro-batches.

        The step is run unless the answer is cached. Returns None if it cannot be run or judged.
        """
        key = *ranks.case.mesh.values(), recipe, micro_batches
        if key not in self._is_right:
            self._is_right[key] = None
            right = self._reference(ranks, recipe) if self.observer.can_run else None
            if isinstance(right, Expected):
                _, results = self._step(ranks, recipe, micro_batches)
                errors = {} if _why_unusable(results, right.checksum) else checks.gradient_errors(results, right)
                self._is_right[key] = max(errors.values()) <= 1 if errors else None
        return self._is_right[key]

    def _predictions(self, ranks: _Ranks, recipe: Recipe) -> list[tuple[Fault, Gradients]]:
        """Have rank 0 compute the gradients that each known fault of a step would give. Returns [] if it cannot."""
        if self._is_own_reference or not self.observer.can_run:
            return []
        (outcome,) = self._run(ranks, [reference.hypothesis_scenario(recipe)], recipe)
        found = outcome.payloads[0].extra if outcome.finished else None
        return found if isinstance(found, list) else []

    def _reference(self, ranks: _Ranks, recipe: Recipe) -> Expected | Examined:
        """Return the reference loss, gradients and tolerances for ``recipe``'s model and batch, cached where possible.

        If they cannot be computed, return an ``Examined`` whose skipped or failed findings say why.
        """
        if recipe not in self._references and self._is_own_reference:
            self._run_alone([(ranks.case, recipe)], ranks.where)
        if recipe in self._references:
            return self._references[recipe]
        (outcome,) = self._run(ranks, [reference.scenario(recipe)], recipe)
        if not outcome.payloads:  # the trainer's import or setup failed
            return Examined({"completes": failures.unfinished(outcome)}, [outcome])
        if outcome.stranded:
            return self._cannot_check("its reference issues a collective, but must compute in one process")
        if not outcome.finished:
            return self._cannot_check(f"its reference did not finish: {failures.unfinished(outcome).message}")
        runs = outcome.payloads[0].extra
        self._references[recipe] = self._cannot_check(runs) if isinstance(runs, str) else self._expect(recipe, runs)
        return self._references[recipe]

    def _run_alone(self, cases: list[tuple[StepCase, Recipe]], where: Placement) -> None:
        """Compute and cache the references under ``reference="self"``, by running the step on one rank and micro-batch.

        This covers each of ``cases``, and its variant with equal token counts.
        """
        with contextlib.ExitStack() as stack:
            observer = self.observer
            if not observer.host.is_local:  # a launcher has no world of one
                observer = Observer(LocalHost(self.settings), self.settings.timeout)
                stack.callback(observer.close)
            alone = observer.host.place(1, {where.device_type}, may_assert=False)
            for case, recipe in [*cases, *((case, _even(recipe)) for case, recipe in cases)]:
                if recipe not in self._references:
                    found = self._own_reference(_Ranks(observer, planning.on_one_rank(case), alone), recipe)
                    self._references[recipe] = found
                    if isinstance(found, Examined) and any(outcome.lost for outcome in found.outcomes):
                        return

    def _own_reference(self, one_rank: _Ranks, recipe: Recipe) -> Expected | Examined:
        """Derive the reference from three runs of the step on one rank: plain, reseeded, and with perturbed weights.

        If they give no usable reference, return the findings that say why.
        """
        runs: list[stepping.StepResult] = []
        for variation in ({}, {"other_seed": True}, {"nudged": True}):
            outcomes, results = self._step(one_rank, recipe, 1, **variation)
            if not results:
                return Examined({"completes": checks.ending(outcomes).during(_ALONE)}, outcomes)
            runs.append(results[0])
            why = _why_unusable(results, runs[0].checksum)
            if why:
                return self._cannot_check(why)
            failure = checks.lacks_gradients(results) or checks.not_finite(results[0])
            if failure:
                return Examined({"completes": PASSED, "gradient": failure.during(_ALONE)}, outcomes)
        plain, reseeded, nudged = runs
        return self._expect(recipe, reference.Runs(exact=plain, rounded=nudged, repeats=(plain, reseeded)))

    def _expect(self, recipe: Recipe, runs: reference.Runs) -> Expected | Examined:
        try:
            with plain_torch():
                return expected.from_runs(runs, recipe.dtype, of_self=self._is_own_reference)
        except expected.Unrepeatable as why:
            return self._cannot_check(str(why))
        except expected.NoReference as why:
            return Examined(dict.fromkeys(CHECKS, Finding("skipped", str(why))))

    def _cannot_check(self, why: str) -> Examined:
        """Return findings that skip every check because of ``why``, and record ``why`` so that the run cannot pass."""
        self.observer.add_error(f"{self.implementation.name}: {why.splitlines()[0]}")
        return Examined(dict.fromkeys(CHECKS, Finding("skipped", why)))

    def _step(
        self, ranks: _Ranks, recipe: Recipe, micro_batches: int, **variation: bool
    ) -> tuple[list[Outcome], Results]:
        """Run one training step, and return its outcomes and each rank's result: none, unless every rank finished."""
        outcomes = self._run(ranks, stepping.scenarios(recipe, micro_batches, **variation), recipe)
        if not outcomes[-1].finished:
            return outcomes, {}
        results = {rank: log.extra for rank, log in outcomes[-1].payloads.items()}
        if all(result.is_gathered for result in results.values()):
            return outcomes, results
        for leak in outcomes[-1].leaks.values():  # which --fail-on or a baseline may excuse
            why = f"its DTensor gradients could not be judged, since the step {leak}"
            self.observer.add_error(f"{self.implementation.name}: {why}")
        return outcomes, {}

    def _run(self, ranks: _Ranks, scenarios: list[StepScenario], recipe: Recipe) -> list[Outcome]:
        return list(
            ranks.observer.observe(self.implementation, ranks.case, scenarios, recipe.seed, ranks.where).values()
        )


def _even(recipe: Recipe) -> Recipe:
    """Return ``recipe`` with equal token counts on all ranks and micro-batches, and no tied or frozen weights."""
    return replace(recipe, step=replace(recipe.step, mask="even", tied=False, frozen=False))


def _why_unusable(results: Results, checksum: int) -> str | None:
    """Return why a rank could not build its model or batch, or got other weights than the reference; else None."""
    for result in results.values():
        if result.unusable or result.checksum != checksum:
            return result.unusable or UNSEEDED
    return None
