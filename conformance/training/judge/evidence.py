"""One step of the reference and of the candidate, with all that the checks compute from them, each once."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from conformance.report.model import Explanation
from conformance.training.judge import gaps, traces
from conformance.training.judge.gaps import Gap, GradientGap, UpdateGap
from conformance.training.judge.noise import Noise, Tolerance
from conformance.training.judge.rows import Rows
from conformance.training.judge.traces import Trace
from conformance.training.recorder.steps import Sharded, Step

_MOST_LOST = 0.05  # of a norm, by its sum in fp32


@dataclass
class Evidence:
    WHO: ClassVar = "candidate"  # in messages

    number: int
    reference: list[Step]
    candidate: list[Step]
    noise: Noise
    rows: Rows
    run: list["Evidence"]  # of every step that is judged, this one too
    is_excused: bool = False  # whether its gradient is right on weights that differ by one rounding

    @property
    def right(self) -> Step:
        return self.reference[self.number - 1]

    @property
    def got(self) -> Step:
        return self.candidate[self.number - 1]

    @cached_property
    def trace(self) -> Trace:
        return traces.compare(self.got, self.right, self.rows)

    @cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.noise, self.trace if self.noise.of_backward else Trace())

    @property
    def looseness(self) -> float:
        """The tolerance of the gradient, as a fraction of it."""
        return self.tolerance.total

    @property
    def parts(self) -> dict[str, int]:
        """Into how many parts of each kind the candidate splits the step."""
        return {"ranks": len(self.got.ranks), "micro-batches": max(len(rank.passes) for rank in self.got.ranks)}

    @property
    def part_counts(self) -> list[tuple[int, str]]:
        """Each product of those numbers, which a wrong average could scale a gradient by, with words for it."""
        parts = [(count, f"{count} {kind}") for kind, count in self.parts.items() if count > 1]
        chosen = (some for size in range(len(parts)) for some in itertools.combinations(parts, size + 1))
        return [(math.prod(count for count, _ in some), " x ".join(words for _, words in some)) for some in chosen]

    @property
    def has_idle_parts(self) -> bool:
        """Whether some part has nothing to learn. A mean of means then gives such a factor too."""
        parts = {(row.rank, row.micro_batch) for row in self.trace.weights}
        return parts != {(row.rank, row.micro_batch) for row in self.trace.weights if row.tokens}

    def known_fault(self) -> Explanation | None:
        """Return a cause of the wrong gradient that only one who knows the loss can name."""
        return None

    @cached_property
    def data(self) -> Explanation | str | None:
        """The fault in the candidate's rows, or a text if it read other data."""
        return self.rows.compare(self.got, self.right)

    @property
    def other_frozen_weights(self) -> list[str]:
        """The parameters that are not trained, and to which the candidate itself gave other values."""
        frozen = (name for name in self.right.parameters if not self.right.has_gradient(name))
        pairs = {name: (self.got.tensor(name, "own"), self.right.tensor(name, "own")) for name in frozen}
        return [name for name, (ours, theirs) in pairs.items() if ours and theirs and gaps.differ(ours, theirs)]

    # Gradients

    @cached_property
    def _as_recorded(self) -> dict[str, GradientGap]:
        return gaps.of_gradients(self.got, self.right)

    @cached_property
    def factor_of_norms(self) -> float:
        """A common factor of the gradients that the rounding of a clip's norm explains, or else 1.

        A CPU's norm of a long fp32 tensor loses the small terms, and fewer of them in shards. A repeat on other weights
        would not show that. A clipped gradient is known by its norm, which is a threshold's round number.
        """
        whole = gaps.total(gap.worst for gap in self._as_recorded.values())
        if self.right.probe < 1 or not self.noise.allowed(0.0) / 4 < abs(whole.factor - 1) < _MOST_LOST:
            return 1.0
        slack = 4 * sum(map(gaps.lost_by_norm, (self.got, self.right)))
        norm = whole.size * self.right.probe
        is_clipped = math.isclose(norm, float(f"{norm:.2g}"), rel_tol=slack)
        return whole.factor if is_clipped and abs(whole.factor - 1) <= slack else 1.0

    @cached_property
    def gradients(self) -> dict[str, GradientGap]:
        factor = self.factor_of_norms
        return self._as_recorded if factor == 1 else gaps.of_gradients(self.got, self.right, 1 / factor)

    @cached_property
    def whole(self) -> Gap:
        """The gap of all gradients together."""
        return gaps.total(gap.worst for gap in self.gradients.values())

    @cached_property
    def allowed(self) -> dict[str, float]:
        """The norm that each gradient's error may have."""
        shapes = {name: held[0].shape for name, held in (self.got.parameters | self.right.parameters).items()}
        return {
            name: self.tolerance.gradient(name, math.prod(shapes[name]), gap.worst.size, self.whole.size)
            for name, gap in self.gradients.items()
        }

    def share(self, name: str, factor: float = 1.0) -> float:
        """Return a gradient's error over its tolerance, if the right one were ``factor`` times the reference's."""
        return gaps.ratio(self.gradients[name].error(factor), abs(factor) * self.allowed[name])

    @cached_property
    def gradient_shares(self) -> dict[str, float]:
        """Each gradient's error over its tolerance. If each is right but their common scale is not, all are wrong."""
        shares = {name: self.share(name) for name in self.gradients}
        of_scale = abs(self.whole.factor - 1) / self.tolerance.factor
        return dict.fromkeys(shares, of_scale) if max(shares.values(), default=0) <= 1 < of_scale else shares

    @property
    def wrong(self) -> list[str]:
        return [name for name, share in self.gradient_shares.items() if share > 1 and not self.is_excused]

    @property
    def is_off_by_a_factor(self) -> bool:
        """Whether all gradients are one multiple of the reference's."""
        factor = self.whole.factor
        explains = self.whole.error(factor) <= self.whole.error() / 2
        return bool(factor) and explains and all(self.share(name, factor) <= 1 for name in self.gradients)

    @property
    def unclipped(self) -> "Evidence | None":
        """The step whose gradient was made too small to be clipped."""
        return next((step for step in self.run if step.got.probe < 1), None)

    # Updates

    @cached_property
    def updates(self) -> dict[str, UpdateGap]:
        """The gap of each parameter that either run changes, unless only the reference's optimizer got a gradient."""
        found = {}
        for name in self.right.parameters.keys() & self.got.parameters.keys():
            ours, theirs = (weights_after(run, self.number, name) for run in (self.candidate, self.reference))
            own_start, start = self.got.tensor(name, "start"), self.right.tensor(name, "start")
            if not (ours and theirs and own_start and start and theirs.is_whole):
                continue
            is_unchanged = ours.contents <= own_start.contents and theirs.contents <= start.contents
            is_handed = self.got.has_gradient(name) or not self.gradient_shares.get(name, 0) > 1
            if is_handed and (self.right.has_gradient(name) or not is_unchanged):
                found[name] = gaps.of_update(ours, theirs, start, self.right.optimizer_precision(name))
        return {name: found[name] for name in self.right.parameters if name in found}

    @cached_property
    def update_shares(self) -> dict[str, float]:
        return {name: self.tolerance.update_share(name, gap) for name, gap in self.updates.items()}


def weights_after(run: list[Step], number: int, name: str) -> Sharded | None:
    """Return the weights that a step led to: those with which the next began, even in another job, or else its last."""
    following = run[number].tensor(name, "own") if number < len(run) and not run[number].absent else None
    return following or run[number - 1].tensor(name, "end")
