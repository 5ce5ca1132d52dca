"""Judging a clip by the gradient that it leaves, when the loss's gradient is made so large that it must take effect."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from conformance.engine.finding import Finding, failed
from conformance.training.declared.evidence import FirstGradient
from conformance.training.declared.runs import Run, Runs, gradient_norm
from conformance.training.declared.trials import Trial
from conformance.training.judge import gaps
from conformance.training.judge.gaps import Gap

_BEYOND = 2.0**10  # times any threshold


def probe_for(norm: float, present: float) -> float:
    """Return the largest power of 2 that takes a gradient's ``present`` norm to at most ``norm``."""
    return 2.0 ** math.floor(math.log2(norm / present))


def large_probe(first: FirstGradient, max_norm: float | None) -> float:
    """Return a factor that takes the gradient's norm far beyond the step's threshold."""
    return 2 * max(1, probe_for(_BEYOND * max(1, max_norm or 1), first.whole.size))


@dataclass
class Clip:
    """A trial with a large gradient, and the right gradient before any clip."""

    trial: Trial
    unclipped: FirstGradient
    other_batch: Run | None = None  # the same call on another batch, if its threshold is in question

    def __post_init__(self) -> None:
        step = self.trial.got.first
        assert step
        self._probe, self._slack = step.probe, self.unclipped.tolerance.factor + 1e-4
        self._before, self._after = self.unclipped.whole.size * step.probe, _norms(self.trial.got)
        self._kept = self._after[0] / self._before
        unscaled = 1 / self._kept if 0 < self._kept < math.inf else 1  # or the sums would cancel
        self._gaps = gaps.of_gradients(step.only(self.trial.got.shapes), self.unclipped.right, unscaled)

    @property
    def took_effect(self) -> bool:
        return self._kept < 1 / 2

    @property
    def is_by_one_norm(self) -> bool:
        """Whether it took effect, and left a multiple of the whole gradient."""
        return self.took_effect and self._is_scaled(gaps.total(gap.worst for gap in self._gaps.values()))

    def ask_another_batch(self, runs: Runs) -> None:
        even = replace(runs.recipe, step=replace(runs.recipe.step, mask="even"))
        self.other_batch = replace(runs, recipe=even).split(self._probe, follow=None)

    def failure(self, max_norm: float | None) -> Finding | None:
        first = self._by_rank() or (self._not_at(max_norm) if max_norm else self._depends_on_the_batch())
        return first or self._stops_later(max_norm)

    def _stops_later(self, max_norm: float | None) -> Finding | None:
        run = self.trial.got
        limit = max_norm * (1 + self._slack) if max_norm else self._before / 8 if self._kept < 1 / 64 else math.inf
        for step in run.steps:
            if (norm := gradient_norm(step.only(run.shapes))) > limit:
                norms = f"{self._after[0]:.4g} at first, and of {norm:.4g} in step {step.number}"
                return failed("a later step is not clipped", f"the optimizer gets a norm of {norms}", kind="value")
        return None

    def _by_rank(self) -> Finding | None:
        """Fail if each rank scales all that it holds by one factor, and the ranks' factors differ."""
        held: dict[int, Gap] = defaultdict(Gap)
        for gap in (gap for gradient in self._gaps.values() for copies in gradient.copies for gap in copies):
            held[gap.rank] += gap
        factors = {rank: gap.factor * self._kept for rank, gap in held.items() if gap.rr}
        low, high = min(factors, key=factors.__getitem__), max(factors, key=factors.__getitem__)
        if self.trial.alone or not all(self._is_scaled(held[rank]) for rank in factors):
            return None  # one rank has shown what is right, or it is no clip by a norm
        if math.isclose(factors[low], factors[high], rel_tol=2 * self._slack):
            return None
        message = f"rank {low} scales its gradients by {factors[low]:.4g}, and rank {high} by {factors[high]:.4g}"
        return failed("the ranks clip by different norms", f"{message}: take one norm over them all", kind="value")

    def _not_at(self, max_norm: float) -> Finding | None:
        before, after = self._before, self._after
        if any(math.isclose(norm, min(max_norm, before), rel_tol=self._slack) for norm in after):
            return None
        message = f"the optimizer gets a gradient of norm {after[0]:.4g}, where max_norm is {max_norm:g}"
        finding = failed("the gradient is not clipped to max_norm", message, kind="value")
        if math.isclose(after[0], before, rel_tol=self._slack):
            return finding.because("nothing is clipped", fact="nothing is clipped: that is its norm before the clip")
        return finding

    def _depends_on_the_batch(self) -> Finding | None:
        if not (self.other_batch and self.other_batch.first):
            return None
        here, there = self._after, _norms(self.other_batch)
        if any(math.isclose(*pair, rel_tol=2 * self._slack) for pair in zip(here, there, strict=True)):
            return None
        message = f"the clip leaves a norm of {here[0]:.4g} on this batch, and of {there[0]:.4g} on another"
        return failed("the clipped norm depends on the batch", f"{message}, so it has no one threshold", kind="value")

    def _is_scaled(self, gap: Gap) -> bool:
        return gap.error(gap.factor) <= (self.unclipped.tolerance.total + 1e-3) * gap.error(0)


def _norms(run: Run) -> tuple[float, float]:
    """Return the norm of the model's first gradient, by itself and together with any other models'."""
    assert run.first
    return run.norm, gradient_norm(run.first)
