"""One call of a split step, held to the oracle and to the same step on one rank.

A right step is usually within the part of the tolerance that needs no measuring. So the references are run again, with
rounding, only if something is beyond that part.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.training.declared import causes
from conformance.training.declared.evidence import FirstGradient, NoiseOfSums, StepEvidence
from conformance.training.declared.runs import Run, Runs
from conformance.training.declared.stepping import RETURN_THEM
from conformance.training.judge import Undecided, gaps, noise
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.noise import Changes, Noise
from conformance.training.judge.rows import Rows
from conformance.training.recorder.plan import OF_PRODUCTS, ROUNDOFFS
from conformance.training.recorder.steps import Step

_LOGGED_DIGITS = 4  # to which trainers round the loss that they log


@dataclass
class Reference:
    """A run that a step is held to, and how to repeat it with ``rounding`` or ``other_seed``."""

    run: Run
    who: str  # in messages
    repeat: Callable[..., Run]
    is_exact: bool = False  # whether it is in fp64, so that a repeat in the case's dtype already rounds
    random_update: str | None = None  # what of its updates differs between two equal runs, once ``rounded`` has looked
    _rounded: dict[str, Run] = field(default_factory=dict)

    def rounded(self, precision: str) -> Run:
        """Return a repeat that differs as by rounding in ``precision``. Raises ``Undecided`` if repeats are random."""
        if precision not in self._rounded:
            base = self._repeated() if self.is_exact else self.run
            again = self._repeated(other_seed=True)
            changes = noise.measure(again.steps, base.steps)
            if what := noise.beyond_rounding(replace(changes, update={}), precision):
                raise self._random(what)
            self.random_update = noise.beyond_rounding(changes, precision)
            is_done = self.is_exact and precision not in OF_PRODUCTS
            self._rounded[precision] = base if is_done else self._repeated(rounding=2 * ROUNDOFFS[precision])
        return self._rounded[precision]

    def _repeated(self, **variation: object) -> Run:
        run = self.repeat(**variation)
        if len(run.steps) != len(self.run.steps):
            raise self._random("in the steps that it takes")
        return run

    def _random(self, what: str) -> Undecided:
        return Undecided(f"{self.who} differs between two equal runs: {what}. Seed whatever it samples")


@dataclass(frozen=True)
class RightLoss:
    value: float
    tolerance: float

    def share(self, loss: float) -> float:
        rounding = 0.5 * 10**-_LOGGED_DIGITS * (loss == round(loss, _LOGGED_DIGITS))
        return abs(loss - self.value) / (self.tolerance + rounding) if math.isfinite(loss) else math.inf


@dataclass
class Trial:
    """One call of the split step, in lockstep with ``alone`` if there is one, and its evidence."""

    got: Run
    alone: Reference | None
    why_not_compared: str = ""  # with the step on one rank, if the case is split and there is no ``alone``
    first: FirstGradient | None = None  # unless the model has no gradient
    loss: RightLoss | None = None  # unless the reference has none
    steps: list[StepEvidence] = field(default_factory=list)  # against ``alone``, or else against itself
    beyond_first: list[StepEvidence] = field(default_factory=list)  # those with gradients that ``first`` lacks

    @property
    def error(self) -> float:
        """The first gradient's largest error, over its tolerance."""
        return max(self.first.gradient_shares.values()) if self.first else math.inf

    @property
    def is_gradient_right(self) -> bool:
        return self.error <= 1 and not any(step.wrong for step in self.beyond_first)


def compare_first(runs: Runs, trial: Trial, right: Reference) -> None:
    """Fill in the evidence of the trial's first gradient and its loss."""
    ours, theirs = trial.got.first, right.run.first
    if ours is None or theirs is None:
        return
    names, precision = trial.got.shapes, _precision(runs, trial.got)
    got, exact = [ours.only(names)], [theirs.only(names)]
    for name, shape in ((one.name, one.shape) for held in got[0].parameters.values() for one in held):
        if shape != names[name]:
            raise Undecided(
                f"it holds {name} in the shape {shape}, and was given {names[name]}. A shard must be a DTensor. "
                + RETURN_THEM
            )

    def fill(rounded: Run | None) -> None:
        repeat = [rounded.first.only(names)] if rounded and rounded.first else exact
        found = Noise(precision, noise.measure(repeat, exact)) if rounded else Noise(precision)
        changes = {name: gap.peak for name, gap in gaps.of_gradients(repeat[0], exact[0]).items()} if rounded else {}
        run = list[Evidence]()
        first = FirstGradient(1, exact, got, found, Rows(exact, got), run, case=runs.case, changes=changes)
        first.altered = _altered(ours, trial.alone) if rounded else []
        if right.is_exact:
            first.find_fault = functools.partial(causes.known_fault, runs)
        run.append(first)
        trial.first, trial.loss = first, _right_loss(first, right.run, rounded or right.run)

    fill(None)
    if trial.error > 1 or (trial.loss and any(trial.loss.share(loss) > 1 for loss in trial.got.losses.values())):
        fill(right.rounded(precision))


def compare_steps(
    runs: Runs,
    trial: Trial,
    why_alone_is_wrong: Callable[[], str] = str,
    with_updates: bool = True,
    unclipped: Evidence | None = None,
) -> None:
    """Fill in the evidence of each step that all ranks took. If ``alone`` proves to be no reference, drop it."""
    got, first, precision = trial.got.steps, trial.got.first if trial.first else None, _precision(runs, trial.got)

    def fill(changes: Changes) -> None:
        found = NoiseOfSums(precision, changes, tokens=runs.case.token_count)
        right = trial.alone.run.steps if trial.alone else got
        run, rows = list[Evidence](), Rows(right, got)
        taken = [step.number for step, _ in zip(got, right, strict=False) if not step.absent]
        trial.steps = [
            StepEvidence(n, right, got, found, rows, run, case=runs.case, when_small=unclipped) for n in taken
        ]
        trial.beyond_first = [step for step in trial.steps if step.got is not first or _trains_more(step, trial.got)]
        run += trial.steps

    fill(Changes())
    updates = (share for step in trial.steps if with_updates for share in step.update_shares.values())
    if not trial.alone or not (any(step.wrong for step in trial.beyond_first) or max(updates, default=0) > 1):
        return
    try:
        fill(noise.measure(trial.alone.rounded(precision).steps, trial.alone.run.steps))
        random = trial.alone.random_update if with_updates else None
        why = f"its optimizer is random, and two equal runs differ in {random}" if random else why_alone_is_wrong()
    except Undecided as error:
        why = str(error)
    if why:
        trial.alone, trial.why_not_compared = None, why
        fill(Changes())


def _altered(got: Step, alone: Reference | None) -> list[str]:
    right = alone.run.first if alone else None
    pairs = {name: (got.tensor(name, "start"), right.tensor(name, "start")) for name in got.parameters} if right else {}
    return [name for name, (ours, theirs) in pairs.items() if ours and theirs and gaps.differ(ours, theirs)]


def _trains_more(step: Evidence, run: Run) -> bool:
    return any(name not in run.shapes and step.got.has_gradient(name) for name in step.got.parameters)


def _precision(runs: Runs, got: Run) -> str:
    """Return the case's dtype, or the coarser precision of fp32 products that the step has switched on."""
    used = precisions(got.steps).intersection(OF_PRODUCTS)
    return max([runs.recipe.dtype, *used], key=ROUNDOFFS.__getitem__)


def precisions(steps: list[Step]) -> set[str]:
    return {precision for step in steps for rank in step.ranks for precision in rank.precisions}


def _right_loss(first: FirstGradient, right: Run, rounded: Run) -> RightLoss | None:
    if not (right.losses and rounded.losses):
        return None
    value, (of_change, of_own, _) = right.losses[0], first.multiples
    size = max(abs(value), 1)  # a loss near 0 is a difference of terms near 1, as in GRPO
    tolerance = of_change * abs(rounded.losses[0] - value) + of_own / 2 * first.noise.roundoff * size
    return RightLoss(value, tolerance) if math.isfinite(tolerance) else None
