"""In the runner: having a step, or its oracle, recorded on the case's ranks or on one rank beside them."""

import concurrent.futures
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from conformance.core.settings import Settings
from conformance.engine import failures
from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes.local import LocalHost
from conformance.ranks.processes.placement import Placement
from conformance.training.declared import folders, oracle, planning, stepping
from conformance.training.declared.batches import Recipe
from conformance.training.declared.cases import StepCase
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.inputs import UNSEEDED
from conformance.training.declared.oracle import Fit
from conformance.training.declared.stepping import RETURN_THEM, Job, StepResult, StepScenario
from conformance.training.judge import Undecided
from conformance.training.recorder import shards, steps
from conformance.training.recorder.models import LOOSE
from conformance.training.recorder.plan import Plan
from conformance.training.recorder.records import ParameterRecord
from conformance.training.recorder.steps import Step

A = TypeVar("A")
B = TypeVar("B")


def gradient_norm(step: Step) -> float:
    gradients = filter(None, (step.tensor(name, "gradient") for name in step.parameters))
    return math.hypot(*(shards.norm(each.values(copies[0])) for each in gradients for copies in each.regions))


@dataclass(frozen=True)
class Run:
    """One call of a step, or of its oracle."""

    outcome: Outcome
    folder: str
    steps: list[Step] = field(default_factory=list)  # none unless every rank finished

    @property
    def results(self) -> dict[int, StepResult]:
        return {rank: log.extra for rank, log in self.outcome.payloads.items() if log.extra}

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of the parameters of the model that it was given."""
        return self.results[0].shapes

    @property
    def first(self) -> Step | None:
        """The first step in which that model gets a gradient."""
        return next((step for step in self.steps if any(map(step.has_gradient, self.shapes))), None)

    @property
    def optimizer_steps(self) -> int:
        return sum(any(map(step.settings, step.parameters)) for step in self.steps)

    @cached_property
    def norm(self) -> float:
        """Of the given model's whole gradient in that step, as its optimizer got it."""
        return gradient_norm(self.first.only(self.shapes)) if self.first else 0.0

    @property
    def returns_gradients(self) -> bool:
        return any(result.returns_gradients for result in self.results.values())

    @property
    def refusal(self) -> str | None:
        why = next(filter(None, (result.refusal for result in self.results.values())), None)
        trained = (name for step in self.steps for name in step.parameters if step.has_gradient(name))
        if not (why or self.first) and any(name.startswith(LOOSE) for name in trained):
            why = "its optimizer trains tensors that are in no module, such as master weights or a flat buffer"
        return why and f"it cannot be recorded: {why}. {RETURN_THEM}"

    @property
    def losses(self) -> dict[int, float]:
        """The loss of each rank that returned one. A DTensor's partial sums are added up."""
        own = {rank: result.loss for rank, result in self.results.items() if result.loss is not None}
        parts = {rank: self.results[rank].loss_part for rank in own}
        return {
            rank: part.weight * sum(own.get(other, 0) for other in part.ranks) if part else own[rank]
            for rank, part in parts.items()
        }


class Ranks:
    """The processes that call one trainer: those of ``observer``, and one beside them that calls it unsplit."""

    def __init__(self, implementation: Implementation[Trainer], observer: Observer, settings: Settings) -> None:
        self.implementation, self.observer = implementation, observer
        self.beside = Observer(LocalHost(settings), settings.timeout)
        self.thread = concurrent.futures.ThreadPoolExecutor(1)  # which waits for that one
        self.returns_gradients = False  # whether the step did in its last call, so that its optimizer is left alone
        self.sketches = False  # whether to record activations, which is worth its time once a gradient is wrong

    def close(self, gently: bool) -> None:
        self.beside.close(gently)
        self.thread.submit(self.beside.close, False)  # an interrupt may have come while that was starting the rank
        self.thread.shutdown(wait=False)
        for message in self.beside.errors:
            self.observer.add_error(message)


@dataclass
class NoEvidence(Exception):
    """The case has nothing to compare, as when the trainer's import fails, and these are its findings."""

    findings: dict[str, Finding]
    outcome: Outcome


@dataclass
class Runs:
    """Makes the runs of one case, with their recordings in ``scratch``. Each method may raise ``Undecided``."""

    ranks: Ranks
    case: StepCase
    recipe: Recipe
    where: Placement
    scratch: str
    _checksum: int | None = None

    @property
    def trainer(self) -> Trainer:
        return self.ranks.implementation.declaration

    @property
    def can_run(self) -> bool:
        return self.ranks.observer.can_run

    @property
    def why_never_alone(self) -> str | None:
        """Why the step is no longer called on one rank: it has hung or crashed there too often."""
        return self.ranks.beside.timeouts[self.ranks.implementation.name].given_up(1)

    def split(self, probe: float, follow: Run | None) -> Run:
        """Call the step as the case splits it, with the loss's gradient multiplied by ``probe``."""
        job = Job(self.recipe, self._plan(probe, follow), self.recipe.step.micro_batches)
        if not self.ranks.observer.host.is_local:
            job = replace(job, followed=folders.pack(follow.folder) if follow else {})
        run = self._step(self.ranks.observer, self.case, self.where, job)
        if run.refusal:
            raise Undecided(run.refusal)
        return run

    def alone(self, probe: float, follow: Run | None = None, rounding: float = 0.0, other_seed: bool = False) -> Run:
        """Call the step on one rank with one micro-batch, on weights that are changed by ``rounding``."""
        if why := self.why_never_alone:
            raise Undecided(f"its calls on one rank were {why}")
        job = Job(self.recipe, replace(self._plan(probe, follow), weight_rounding=rounding), other_seed=other_seed)
        with self._one_device() as where:
            return self._step(self.ranks.beside, planning.on_one_rank(self.case), where, job)

    def oracle(self, is_exact: bool = True, rounding: float = 0.0, other_seed: bool = False) -> Run:
        plan = replace(self._plan(1.0, None), folder=folders.make(self.scratch), watches_only=True)
        job = Job(self.recipe, replace(plan, weight_rounding=rounding), other_seed=other_seed)
        outcome = self._observe(self.ranks.observer, self.case, self.where, oracle.scenario(job, is_exact))
        if not outcome.payloads:
            raise NoEvidence({"completes": failures.unfinished(outcome)}, outcome)
        if outcome.stranded:
            raise Undecided("its reference issues a collective, but must compute in one process")
        if not outcome.finished:
            raise Undecided(f"its reference did not finish: {failures.unfinished(outcome).message}")
        return self._read(outcome, plan)

    def side_by_side(self, on_the_ranks: Callable[[], A], beside: Callable[[], B]) -> tuple[A, B]:
        """Make a run on the case's ranks and one on the rank beside them, at once unless they would share a GPU."""
        if self.where.gpus:
            return on_the_ranks(), beside()
        other = self.ranks.thread.submit(beside)
        try:
            return on_the_ranks(), other.result()
        except Exception:
            concurrent.futures.wait([other])
            raise

    def fits(self, got: Step) -> list[Fit]:
        """Return how well each known fault fits a step's gradients, or nothing if that cannot be computed."""
        if not self.can_run:
            return []
        scenario = oracle.fitting_scenario(Job(self.recipe, self._plan(1.0, None)), got)
        outcome = self._observe(self.ranks.observer, self.case, self.where, scenario)
        found = outcome.payloads[0].extra if outcome.finished else None
        return found if isinstance(found, list) else []

    def _plan(self, probe: float, follow: Run | None) -> Plan:
        return Plan(sys.maxsize, follow=follow.folder if follow else None, probe=probe, sketches=self.ranks.sketches)

    def _step(self, observer: Observer, case: StepCase, where: Placement, job: Job) -> Run:
        """Call the step, and again in the other way if it turns out to return its gradients, or no longer to."""

        def call(watches_only: bool) -> Run:
            plan = replace(job.plan, folder=folders.make(self.scratch), watches_only=watches_only)
            run = self._read(self._observe(observer, case, where, stepping.scenario(replace(job, plan=plan))), plan)
            _leave_out_other_stages(run, case)
            return run

        expected = self.ranks.returns_gradients
        run = call(expected)
        if run.refusal or (run.steps and run.returns_gradients != expected):
            other = call(not expected)
            if other.steps and other.returns_gradients != expected:
                self.ranks.returns_gradients, run = not expected, other
        return run

    def _observe(self, observer: Observer, case: StepCase, where: Placement, scenario: StepScenario) -> Outcome:
        if not observer.can_run:
            raise Undecided("it must run again to be judged, and a launcher's ranks cannot be restarted")
        (outcome,) = observer.observe(self.ranks.implementation, case, [scenario], self.recipe.seed, where).values()
        return outcome

    def _read(self, outcome: Outcome, plan: Plan) -> Run:
        run = Run(outcome, plan.folder)
        for result in run.results.values():
            self._checksum = result.checksum if self._checksum is None else self._checksum
            if result.unusable or result.checksum != self._checksum:
                raise Undecided(result.unusable or UNSEEDED)
            folders.unpack(result.files, plan.folder)
        return replace(run, steps=steps.read(plan.folder, plan.follow)) if outcome.finished else run

    @contextlib.contextmanager
    def _one_device(self) -> Iterator[Placement]:
        """Yield a place for the rank beside. On GPUs it borrows one of the case's, whose ranks are idle meanwhile."""
        with self.ranks.observer.device(self.where) as device:
            yield Placement(self.where.backend, 1, min(self.where.gpus, 1), device)


def _leave_out_other_stages(run: Run, case: StepCase) -> None:
    """Mark the given model's parameters as unused in each pipeline stage that neither calls nor trains them."""
    stages = case.mesh.get("pp", 1)
    size = case.grouping.world // stages  # "pp" is the mesh's outermost dimension

    def is_held(step: Step, record: ParameterRecord) -> bool:
        piece = record.pieces.get("gradient")
        return stages == 1 or record.is_called or bool(piece and piece.digest and step.store.load(piece.digest).any())

    for step in run.steps:
        records = [(rank.rank // size, one) for rank in step.ranks for one in rank.parameters if one.name in run.shapes]
        held = {(stage, one.name) for stage, one in records if is_held(step, one)}
        for stage, one in records:
            one.is_used = (stage, one.name) in held
