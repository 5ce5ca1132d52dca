"""Error propagation from the logits to the log-sum-exp, the log-probabilities and the softmax."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.tolerances import rounding

# In units of 4 roundoffs, for a GPU's fast functions: near 1, its exp errs by 4 and its log by up to 6.
APPROXIMATIONS = 3


@dataclass(frozen=True)
class Logits:
    """The logits after some transforms (bias, temperature, soft cap), with the error that a correct loss may have.

    ``z`` is ``[tokens, classes]``, without padding, and ``error`` is its absolute error. ``slope`` is the derivative of
    ``z`` by the untransformed logits, and ``slope_error`` is its absolute error. All three broadcast to ``z``.
    """

    z: Tensor
    error: Tensor
    slope: Tensor
    slope_error: Tensor

    def gradient_tolerance(self, error: Tensor, size: Tensor) -> Tensor:
        """Return the tolerance of the untransformed logits' gradient, given the error and magnitude of ``z``'s."""
        return error * (self.slope + self.slope_error) + size * self.slope_error


class Softmax:
    """The exact softmax of ``logits``, and the absolute errors that a correct loss may have in it.

    ``lse`` and ``lse_error`` are ``[tokens, 1]``. ``p``, ``log_p``, their errors and ``depth`` (``|log_p|``) are
    ``[tokens, classes]``. ``p_shift`` is the part of ``p_error`` caused by errors in the logits, and ``floor`` the part
    allowed for flushing subnormals to 0.
    """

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
        # The error is capped at 2: a value that far off is not a probability.
        self.p_error = (4 * u * self.p * (size + self.depth) + self.p_shift).clamp(max=2) + self.floor

    @property
    def p_loss(self) -> Tensor:
        """A tighter ``p_error`` for sums over the classes: flushing a subnormal ``p`` to 0 loses only ``p`` itself."""
        return self.p_error - self.floor + self.p.clamp(max=self.floor)


def with_a_narrow_softmax(case: Case, logits: Logits) -> Logits:
    """Add to the logits' error what computing their softmax in 16 bits can do, as an equivalent error of each logit.

    Such a loss rounds the log-sum-exp and each logit's distance from it. It also rounds each exponential, the sum on
    each rank and across the ranks, and the quotient.
    """
    lse = logits.z.logsumexp(1, keepdim=True)
    roundings = magnitude(lse) + magnitude(logits.z - lse) + 3 + len(case.partition.class_sizes) / 2
    unit = rounding.softmax_unit(case)
    # The gradient is then rounded again at each of a few products.
    return replace(
        logits, error=logits.error + unit * roundings, slope_error=logits.slope_error + 4 * unit * logits.slope
    )


def magnitude(values: Tensor) -> Tensor:
    """Return ``|values|``, with 0 for NaN and infinities. Masked columns only ever multiply a probability of 0."""
    return values.abs().nan_to_num(posinf=0)
