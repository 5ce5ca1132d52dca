"""Logits with their errors, and what those do to a softmax."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.tolerances import rounding

# In units of 4 roundoffs, for a GPU's fast functions: near 1, its exp errs by 4 and its log by up to 6.
APPROXIMATIONS = 3


@dataclass(frozen=True)
class Logits:
    """The real columns after some options, their slope to the logits as given, and the error in each.

    All but ``z`` are 0-d while they are the same everywhere.
    """

    z: Tensor
    error: Tensor
    slope: Tensor
    slope_error: Tensor

    def gradient_bound(self, error: Tensor, size: Tensor) -> Tensor:
        """From the error and magnitude of the gradient to ``z``."""
        return error * (self.slope + self.slope_error) + size * self.slope_error


class Softmax:
    def __init__(self, case: Case, logits: Logits) -> None:
        u, z = rounding.unit(case), logits.z
        self.floor = rounding.flushed(case)
        self.lse, self.log_p = z.logsumexp(1, keepdim=True), z.log_softmax(1)
        self.p, self.depth = self.log_p.exp(), magnitude(self.log_p)
        summing = ((1 - self.p.amax(1, keepdim=True)) / u).clamp(max=2 + math.sqrt(z.shape[1]) / 8)
        size = torch.maximum(self.lse.abs(), z.amax(1, keepdim=True).abs()) + APPROXIMATIONS + summing

        # What the logits' own errors do to the log-sum and to each probability, without linearising.
        lse_shift = self.p_shift = z.new_zeros(())
        if logits.error.ndim:
            lse_shift = (self.log_p + logits.error).logsumexp(1, keepdim=True).clamp(min=0)
            self.p_shift = (self.log_p + logits.error + lse_shift).clamp(max=0).exp() - self.p
        self.lse_error = 4 * u * size + lse_shift
        self.log_p_error = self.lse_error + 4 * u * self.depth + logits.error
        # Past 2 it is no probability.
        self.p_error = (4 * u * self.p * (size + self.depth) + self.p_shift).clamp(max=2) + self.floor

    @property
    def p_loss(self) -> Tensor:
        """``p_error`` for a sum over the classes: flushing a subnormal to 0 loses that number itself and no more."""
        return self.p_error - self.floor + self.p.clamp(max=self.floor)


def magnitude(values: Tensor) -> Tensor:
    """``|values|``, but 0 on masked columns, where it only ever multiplies a probability of 0."""
    return values.abs().nan_to_num(posinf=0)
