"""The soft cap transform: ``cap * tanh(logits / cap)``."""

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.options.base import Option
from conformance.losses.tolerances import rounding
from conformance.losses.tolerances.softmax import Logits, magnitude


class Softcap(Option):
    name = "softcap"
    values = (30.0, 8.0, 0.5, 1000.0)

    def apply(self, z: Tensor, value: float) -> Tensor:
        return value * torch.tanh(z / value)

    def carry(self, case: Case, logits: Logits, value: float, roundoff: float) -> Logits:
        error = logits.error + roundoff * magnitude(logits.z)
        steepest = 1 - torch.tanh((logits.z.abs() - error).clamp(min=0) / value) ** 2
        tanh = torch.tanh(logits.z / value)
        # A tanh computed from exp has an absolute error, even near 0.
        error = error * steepest + roundoff * value * tanh.abs() + 4 * rounding.unit(case) * value
        slope_error = logits.slope_error * steepest + logits.slope * (2 * error / value + roundoff)
        return Logits(value * tanh, error, logits.slope * (1 - tanh**2), slope_error)
