"""What a back end computes: a few numbers for each row forward, and the row's gradient backward.

A row ``x`` is first mapped to ``y``, and then to its distances ``d <= 0`` below a peak:

    without a soft cap    y = x                           d = (y - peak) / temperature
    with one              y = cap * tanh(x / (T * cap))   d = y - peak

Subtracting before dividing keeps ``d`` exact at any offset.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Planes of the statistics. The first three are always there.
PEAK = 0  # max(y), or -inf
SUM = 1  # sum(exp(d))
TARGET = 2  # y at the target's column, or 0 if it is not in this shard
SPREAD = 3  # sum(-w * d), if asked for
MASS = 4  # sum(w), with SPREAD
MOMENT = -1  # sum(-d * exp(d)), if asked for

# Planes of the gradient's coefficients:
#   dL/dy = exp(d) * (ON_EXP + ON_MOMENT * d) - ON_TARGET * [column is the target] - ON_WEIGHT * w
ON_EXP, ON_TARGET, ON_WEIGHT, ON_MOMENT = range(4)


class Rows(NamedTuple):
    """``A * B`` rows of ``V > 0`` logits. Two row axes let a transposed view through without a copy."""

    logits: Tensor  # [A, B, V], any strides
    column: Tensor  # [A, B] int64: the target's column; outside 0..V-1 if it is elsewhere
    weights: Tensor | None  # [A, B, V], any strides: w, which is 1 if None
    inverse_temperature: Tensor | None  # [A, B], in the working dtype
    softcap: float | None
    spread: bool  # whether SPREAD, MASS and ON_WEIGHT are in use
    moment: bool  # whether MOMENT and ON_MOMENT are


class Backend(Protocol):
    """A module of kernels. Every tensor not said to have "any strides" is contiguous."""

    def row_stats(self, rows: Rows, out: Tensor) -> None:
        """Write the statistics into ``out[planes, A, B]``, which is fp64."""

    def row_grad(self, rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
        """Write ``dL/dy`` into ``out[A, B, V]``, which has any strides and may be the logits.

        ``peak[A, B]`` and ``coefficients[4, A, B]`` are in the working dtype. ``chain`` multiplies by
        the soft cap's derivative. A row whose coefficients are all 0 gets zeros, whatever its logits.
        """


def planes(spread: bool, moment: bool) -> int:
    return 3 + 2 * int(spread) + int(moment)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
