"""The judge's evidence of a declared step, where the suite knows the mesh, the data, and the first gradient.

That gradient is judged element by element. Let ``u`` be the roundoff, and ``e`` the largest change in a parameter's
gradient ``g`` when the reference is run again with rounding. Each element of ``g`` may err by

    fp32:   16 e + 256 u max|g| + 16 u (the largest element of any gradient)
    below:   3 e +   4 u max|g| +  u/16 (the same)

The last term is for a gradient that is 0 but for cancellation, such as that of an attention key's bias.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from conformance.core.wording import listing
from conformance.report.model import Explanation
from conformance.training.declared.batches import IDLE
from conformance.training.declared.cases import StepCase
from conformance.training.judge import gaps
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.noise import Noise
from conformance.training.recorder.plan import ROUNDOFFS


@dataclass(frozen=True)
class NoiseOfSums(Noise):
    """Adds the error of an fp32 sum over many tokens. A repeat sums in the same order, and so does not show it."""

    tokens: int = 0

    def allowed(self, change: float, size: float = 1.0) -> float:
        of_sums = 8 * change + 4 * math.sqrt(self.tokens) * ROUNDOFFS["fp32"] * size
        return max(super().allowed(change, size), of_sums if self.precision == "fp32" else 0)


@dataclass(kw_only=True)
class StepEvidence(Evidence):
    WHO: ClassVar = "step"

    case: StepCase
    when_small: Evidence | None = None  # of a large gradient: the first gradient where no clip takes effect

    @property
    def unclipped(self) -> Evidence | None:
        return self.when_small

    @cached_property
    def data(self) -> Explanation | None:
        """The fault in the rows. Both got one batch, so rows that cannot be matched are only cut in another way."""
        found = self.rows.compare(self.got, self.right)
        return None if isinstance(found, str) else found

    @property
    def parts(self) -> dict[str, int]:
        mesh, asked = self.case.mesh, self.case.problem.step.micro_batches
        seen = super().parts["micro-batches"] if mesh.get("pp", 1) > 1 else 0  # a schedule cuts its own
        return {f"{dim} ranks": size for dim, size in mesh.items()} | {"micro-batches": seen or asked}

    @property
    def has_idle_parts(self) -> bool:
        return self.case.problem.step.mask in IDLE


@dataclass(kw_only=True)
class FirstGradient(StepEvidence):
    changes: dict[str, float] = field(default_factory=dict)  # e, by parameter
    altered: list[str] = field(default_factory=list)  # the weights that only the split step changes before its forward
    find_fault: Callable[["FirstGradient"], Explanation | None] = lambda evidence: None

    @property
    def multiples(self) -> tuple[float, float, float]:
        return (16, 256, 16) if self.noise.precision == "fp32" else (3, 4, 1 / 16)

    @cached_property
    def bounds(self) -> dict[str, float]:
        """The error that an element of each gradient may have."""
        (of_change, of_own, of_any), roundoff = self.multiples, self.noise.roundoff
        return {
            name: of_change * self.changes.get(name, 0.0)
            + roundoff * (of_own * gap.worst.top + of_any * self.whole.top)
            for name, gap in self.gradients.items()
        }

    @property
    def looseness(self) -> float:
        largest = max(self.gradients, key=lambda name: self.gradients[name].worst.top)
        return self.bounds[largest] / self.whole.top if all(map(math.isfinite, self.bounds.values())) else math.inf

    @cached_property
    def gradient_shares(self) -> dict[str, float]:
        return {name: gaps.ratio(gap.peak, self.bounds[name]) for name, gap in self.gradients.items()}

    def known_fault(self) -> Explanation | None:
        if self.altered:
            fact = f"it changes {listing(self.altered)} before its first forward, which on one rank it does not"
            return Explanation("it starts from other weights", fact)
        return self.find_fault(self)

    def worst_element(self) -> dict[str, Any] | None:
        """Describe the element with the largest error, as reports do, unless only one side has that gradient."""
        name = max(self.gradients, key=self.gradient_shares.__getitem__)
        ours, theirs = self.got.tensor(name, "gradient"), self.right.tensor(name, "gradient")
        if not (ours and theirs):
            return None
        found = []
        for copy in (copy for copy in ours.copies if math.prod(ours.values(copy).shape)):
            got, right = ours.values(copy), theirs.read(copy.region)
            errors = (
                (got.double() / self.got.probe).sub_(right, alpha=1 / self.right.probe).abs_().nan_to_num_(math.inf)
            )
            own = np.unravel_index(int(errors.argmax()), errors.shape)
            places = [[place for span in ranges for place in range(*span)] for ranges in copy.region]
            worst = {"tensor": name, "rank": copy.rank, "index": [each[i] for each, i in zip(places, own, strict=True)]}
            worst |= {"got": float(got[own]) / self.got.probe, "expected": float(right[own]) / self.right.probe}
            found.append((float(errors[own]), worst | {"bound": self.bounds[name]}))
        return max(found, key=lambda pair: pair[0])[1]
