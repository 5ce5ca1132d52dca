"""Tolerances, from how much a run changes when it is repeated with one rounding more.

Let ``u`` be the roundoff, ``g`` the norm of a parameter's gradient, ``G`` that of all gradients, and ``e`` the largest
change that a repeat made in that gradient in any step, as a fraction of that step's ``G``. Its error may have the norm

    fp32:               8 e G + 128 u g + 4 u G
    TF32, fp16, bf16:   3 e G +   4 u g + u G / 32

The last term is for cancellation. It is at most ``g / 5`` if the repeat kept a quarter of that gradient's bits.
Otherwise the gradient is nothing but noise, as for a bias before a BatchNorm, and the change of all gradients together
is added. ``e`` counts more for a parameter of few elements, since it is then a rough estimate.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace

from conformance.core.wording import percent
from conformance.training.judge import gaps, traces
from conformance.training.judge.gaps import UpdateGap
from conformance.training.judge.rows import Rows
from conformance.training.judge.traces import Trace
from conformance.training.recorder.plan import ROUNDOFFS
from conformance.training.recorder.steps import Step

LOOSEST = 0.2  # of the right value's norm. With a wider tolerance nothing passes, since a fault would too.
REPEATABLE_IN_FP32 = 1e-4  # a larger change than this is either randomness or an ill-conditioned model


@dataclass
class Changes:
    """The largest relative changes, in any step, between a run and a repeat of it. Recordings store this."""

    total: float = 0.0  # of all gradients together
    factor: float = 0.0  # of their common scale
    gradient: dict[str, float] = field(default_factory=dict)  # by parameter, relative to all gradients together
    update: dict[str, float] = field(default_factory=dict)  # by parameter
    update_factor: dict[str, float] = field(default_factory=dict)  # of each update's scale
    buffer: dict[str, float] = field(default_factory=dict)
    forward: dict[str, float] = field(default_factory=dict)  # by point
    backward: dict[str, float] = field(default_factory=dict)


def measure(repeat: list[Step], run: list[Step], is_rescaled: bool = False) -> Changes:
    """Compare a repeat with its run. With ``is_rescaled``, a common factor of the gradients is no change."""
    changes, rows = Changes(), Rows(run, repeat)
    for got, right in zip(repeat, run, strict=True):
        found = gaps.of_gradients(got, right)
        whole = gaps.total(gap.worst for gap in found.values())
        factor = whole.factor if is_rescaled else 1.0
        changes.total = max(changes.total, gaps.ratio(whole.error(factor), whole.size))
        changes.factor = max(changes.factor, abs(whole.factor - factor))
        _raise_to(changes.gradient, ((name, gaps.ratio(gap.error(factor), whole.size)) for name, gap in found.items()))
        for name in found:
            ours, theirs = got.tensor(name, "stepped"), right.tensor(name, "stepped")
            start = right.tensor(name, "start")
            if ours and theirs and start:
                update = gaps.of_update(ours, theirs, start, right.optimizer_precision(name))
                _raise_to(changes.update, [(name, gaps.ratio(update.excess, update.change.size))])
                _raise_to(changes.update_factor, [(name, abs(update.change.factor - 1))])
        _raise_to(changes.buffer, ((name, gap.relative) for name, gap in gaps.of_buffers(got, right).items()))
        trace = traces.compare(got, right, rows)
        _raise_to(changes.forward, ((point, gap.relative) for point, gap in trace.forward.items()))
        _raise_to(changes.backward, ((point, gap.relative) for point, gap in trace.backward.items()))
    return changes


def beyond_rounding(changes: Changes, precision: str) -> str | None:
    """Say what a repeat on the same weights changed by more than kernels that sum in any order would, if anything."""
    rounding = REPEATABLE_IN_FP32 / 16 if precision == "fp32" else ROUNDOFFS[precision]
    found = [
        (change, rounding, f"the activation at {traces.module_of(point) or 'the output'}")
        for point, change in changes.forward.items()
    ]
    found += [(changes.total, 16 * rounding, "the gradient")]
    found += [(change, REPEATABLE_IN_FP32, f"the update of {name}") for name, change in changes.update.items()]
    return next((f"{what} by {percent(change)}" for change, limit, what in found if change > limit), None)


def _raise_to(largest: dict[str, float], values: Iterable[tuple[str, float]]) -> None:
    for key, value in values:
        largest[key] = max(largest.get(key, 0.0), value)


@dataclass(frozen=True)
class Noise:
    """What rounding does to a run. Recordings store this."""

    precision: str
    of_weights: Changes = field(default_factory=Changes)  # when each weight changes by one rounding
    of_backward: Changes | None = None  # when only the loss's gradient does; measured below fp32
    outputs: list[str] = field(default_factory=list)  # what the command printed, as it is and on the changed weights

    @property
    def roundoff(self) -> float:
        return ROUNDOFFS[self.precision]

    def with_at_least(self, other: "Noise") -> "Noise":
        """Return this noise, raised to the other's wherever that is larger."""
        ours, theirs = asdict(self.of_weights), asdict(other.of_weights)
        for key, value in theirs.items():
            if isinstance(value, dict):
                _raise_to(ours[key], value.items())
            else:
                _raise_to(ours, [(key, value)])
        return replace(self, of_weights=Changes(**ours))

    def allowed(self, change: float, size: float = 1.0) -> float:
        """Return the tolerance for a value of this ``size`` that rounding moves by ``change``."""
        of_change, of_size = (8, 128) if self.precision == "fp32" else (3, 4)
        return of_change * change + of_size * self.roundoff * size


class Tolerance:
    """The tolerances for one step of a candidate.

    In 16 bits most of the noise comes from the forward. A split that computes the same forward, as data parallelism
    does, is therefore held to the noise of the backward alone.
    """

    def __init__(self, noise: Noise, trace: Trace) -> None:
        self.noise = noise
        output, measured = trace.forward.get(trace.output or ""), noise.of_weights.forward.get(trace.output or "")
        self._forward_share = min(1.0, 2 * output.relative / measured) if output and measured else 1.0

    def _change(self, read: Callable[[Changes], float]) -> float:
        whole, backward = read(self.noise.of_weights), self.noise.of_backward
        if backward is None:
            return whole
        return math.sqrt(self._forward_share * whole**2 + (1 - self._forward_share) * read(backward) ** 2)

    def gradient(self, name: str, elements: int, size: float, whole: float) -> float:
        """Return the norm that the error of a gradient of norm ``size`` may have, where all have the norm ``whole``."""
        change = self._change(lambda changes: changes.gradient.get(name, 0.0)) * (1 + 2 / math.sqrt(elements or 1))
        of_cancelling = self.noise.allowed(0.0, whole / (32 if self.noise.precision == "fp32" else 128))
        if size * self.noise.roundoff**0.25 > self.noise.of_weights.gradient.get(name, 0.0) * whole:
            of_cancelling = min(of_cancelling, LOOSEST * size)
        else:
            of_cancelling += self.noise.of_weights.total * whole
        return self.noise.allowed(change * whole, size) + of_cancelling

    @property
    def total(self) -> float:
        """The tolerance of all gradients together, as a fraction of their norm."""
        return self.noise.allowed(self._change(lambda changes: changes.total))

    @property
    def factor(self) -> float:
        """By how much the gradients' common scale may be off. That is sharper, as their errors average out in it."""
        return self.noise.allowed(self._change(lambda changes: changes.factor))

    def update_share(self, name: str, gap: UpdateGap) -> float:
        """Return an update's error over its tolerance. Its scale is held more sharply, as Muon's direction is noisy."""
        changes = self.noise.of_weights
        of_values = gaps.ratio(gap.excess, gap.change.size) / (4 * changes.update.get(name, 0.0) + 1e-5)
        return max(of_values, gap.excess_factor / (4 * changes.update_factor.get(name, 0.0) + 1e-3))

    def buffer(self, name: str) -> float:
        """Return a buffer's tolerance, as a fraction of its norm. Its errors add up, as it is not kept in lockstep."""
        return self.noise.allowed(self.noise.of_weights.buffer.get(name, 0.0)) + 1e-3

    def forward(self, point: str) -> float:
        return self.noise.allowed(self.noise.of_weights.forward.get(point, 0.0), 0.25)

    def backward(self, point: str) -> float:
        return self.noise.allowed(self._change(lambda changes: changes.backward.get(point, 0.0)))
