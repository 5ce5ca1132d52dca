"""The bias transform: ``logits + bias``, with one value for each class."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.tensors import Axis, Spec
from conformance.losses.options.base import Option
from conformance.losses.tolerances.expected import Expected, over_tokens
from conformance.losses.tolerances.softmax import Logits, magnitude


class Bias(Option):
    name = "bias"
    spec = Spec(name, (Axis.CLASSES,), differentiable=True, keyword=True)
    values = (True,)

    def apply(self, z: Tensor, value: Tensor) -> Tensor:
        return z + value[: z.shape[1]].to(z)

    def carry(self, case: Case, logits: Logits, value: Tensor, roundoff: float) -> Logits:
        z = self.apply(logits.z, value)
        added = magnitude(value[: z.shape[1]].double())
        return replace(logits, z=z, error=logits.error + roundoff * (magnitude(z) + added))

    def draw(self, case: Case, rng: np.random.Generator) -> Array:
        return rng.standard_normal(case.partition.columns) * (100 if case.problem.values.biases == "wide" else 1)

    def gradient(self, case: Case, to_logits: Tensor, tolerance: Tensor) -> Expected:
        terms, tolerances = over_tokens(case, to_logits, tolerance)
        return Expected(terms.sum(0), tolerances.sum(0))
