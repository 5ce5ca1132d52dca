"""The temperature transform: ``logits / temperature``, with one number or one for each token."""

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.tensors import PER_TOKEN, Spec
from conformance.losses.options.base import Option
from conformance.losses.tolerances.softmax import Logits, magnitude


class Temperature(Option):
    name = "temperature"
    spec = Spec(name, PER_TOKEN, keyword=True)
    tensor_feature = "token_temperature"
    values = (0.7, 2.0, 0.05, 25.0, True)

    def apply(self, z: Tensor, value: float | Tensor) -> Tensor:
        return z / (value.to(z).reshape(-1, 1) if isinstance(value, Tensor) else value)

    def carry(self, case: Case, logits: Logits, value: float | Tensor, roundoff: float) -> Logits:
        temperature = torch.as_tensor(value, dtype=torch.float64).reshape(-1, 1)
        z, slope = logits.z / temperature, logits.slope / temperature
        error = logits.error / temperature + roundoff * magnitude(z)
        return Logits(z, error, slope, logits.slope_error / temperature + roundoff * slope)

    def draw(self, case: Case, rng: np.random.Generator) -> Array:
        return rng.uniform(0.5, 2, case.partition.count) ** (5 if case.problem.values.temperatures == "wide" else 1)
