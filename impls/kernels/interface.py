"""The cross-entropy kernels that each back end implements, and the layout of the numbers that pass between them.

    forward    statistics -> all-gather -> finish -> total, for a mean or sum
    backward   gradient

A *row* is one token's logits. A rank's *message* for the all-gather is a *header*, which describes its arguments, and
then each row's softmax *statistics* on its shard. ``finish`` merges the messages into each token's *results*.

A row ``x`` is first mapped to ``y``, and then to its distances ``d <= 0`` below its maximum, the *peak*:

    without a soft cap    y = x                           d = (y - peak) / temperature
    with one              y = cap * tanh(x / T / cap)     d = y - peak

Subtracting before dividing keeps ``d`` exact at any offset. Smoothing and soft labels *spread* the loss over
the classes, each with a weight ``w``: its class weight, times its smoothed label if labels are soft.

Rows are computed in the *working dtype*: fp64 for fp64 input, and otherwise fp32. Per-token numbers are always fp64.

A fused loss keeps its fp32 logits for backward in 16 bits each, *packed* as ``x = origin - (code * step) ** 2``. The
origin is the row's maximum, so that is exact, and with it ``p - 1`` at a confident target. The steps grow as the
probabilities shrink: ``exp(d)`` is within 2^-11 down to ``d = -10``, as if it were rounded to fp16, and within 2^-9
down to the smallest fp32 number. ``LAST_CODE`` stands for -inf.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from impls.kernels.options import Options

# A rank's header: a summary of its arguments, so that every rank can check those of all ranks.
START, SIZE = 0, 1  # its range of the sharded axis
LOWEST_ID, HIGHEST_ID = 2, 3  # with ignored tokens as 0
LOWEST_TEMPERATURE = 4  # with ignored tokens as 1, and NaN as -inf
SETTINGS, CONSTANTS, TOKENS = 5, 6, 7  # see checksums.py
HEADER = 8

# A row's statistics on one shard. A rank's message is its header, and then these for each token. Its size must not
# depend on an option, or ranks that differ in one would not get as far as comparing them.
PEAK = 0  # max(y), or -inf
SUM = 1  # sum(exp(d))
TARGET = 2  # y at the target's column, or 0 if it is not in this shard
SPREAD = 3  # sum(-w * d). This and the next two mean something only if an option needs them.
MASS = 4  # sum(w)
MOMENT = 5  # sum(-d * exp(d))
TOP, LIKELIEST = 6, 7  # max(x), and the lowest class id that has it, or inf; only ``with_predictions``
STATISTICS = 8

# A token's results, from all shards: its outputs, and all that backward needs beside the logits.
LOSS, WEIGHT, ENTROPY = 0, 1, 2  # WEIGHT is what it counts for in a mean
KEPT = 3  # 0 if it is ignored, or 1
TARGET_ID = 4
SCALE = 5  # 1 / temperature
ROW_PEAK, INVERSE_SUM, DEPTH = 6, 7, 8  # p = exp(d) * INVERSE_SUM, and DEPTH = sum(-d * p)
PREDICTION = 9  # the LIKELIEST of all shards, or -1 if it is ignored
ON_SOFTMAX, ON_TARGET, ON_WEIGHT = 10, 11, 12  # dloss/dy = ON_SOFTMAX * p - ON_TARGET * [target] - ON_WEIGHT * w
RESULTS = 13
INVALID = -math.inf  # every token's WEIGHT after bad input. Unlike the loss's NaN, it has no other cause

Valid = bool | Tensor  # whether all headers are valid; a 0-d tensor if only the device knows


CODES, LAST_CODE = torch.uint16, 65535


class Packed(NamedTuple):
    """Fp32 logits in 16 bits each."""

    codes: Tensor  # [tokens, V], of dtype CODES; each row is contiguous, and starts at a multiple of 16 bytes
    grid: Tensor  # [tokens, 2], fp32: each row's origin and step


def reach(options: Options) -> float:
    """Return how far below its origin, once divided by the temperature, a packed logit may lie.

    Beyond 88 the probability is 0 in fp32. A soft cap is flat beyond 10 caps from 0, and the origin is held to that.
    """
    return 20 * options.softcap or 88.0


class Rows(NamedTuple):
    """A shard's logits without their padding columns, and the tensors that the kernels read along with them.

    There may be two token axes, so that a transposed view needs no copy.
    """

    logits: Tensor  # [B, V] or [A, B, V], any strides
    soft_labels: Tensor | None  # the same shape, any strides and any floating dtype
    class_weight: Tensor | None  # [V], if w needs them
    left_out: Tensor | None = None  # [tokens, k], sorted int64 class ids that ``statistics`` takes as -inf
    packed: Packed | None = None  # which ``statistics`` writes; ``gradient`` reads it, and ``logits`` are its codes


class Upstream(NamedTuple):
    """The gradients of the outputs: each a scalar, or ``[tokens]`` with any stride, in the working dtype."""

    loss: Tensor
    entropy: Tensor | None = None
    factor: Tensor | None = None  # an fp64 scalar that multiplies both; 0 gives a zero gradient, even from NaN


class Backend(Protocol):
    """The functions that a back end's module of cross-entropy kernels (torch, C or Triton) must provide.

    Tensors are contiguous unless they are said not to be, and ``target`` is int64.
    """

    def header(self, target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
        """Write HEADER numbers at the front of ``out``, by which the other ranks check this rank's arguments.

        They are its shard's ``start`` and ``size``, its lowest and highest target, its lowest temperature, and its
        checksums.
        """

    def statistics(self, rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor) -> None:
        """Write each token's softmax statistics on this shard, such as its maximum and sum, into ``out``.

        If the shard's ``width`` is given, the numbers that ``header`` writes come first. An ignored token's row need
        not be read, unless the softmax is asked for.
        """

    def join(self, pieces: Tensor, options: Options, out: Tensor) -> None:
        """Merge the statistics of several ranges of classes, ``[ranges, tokens, STATISTICS]``, into those of all."""

    def finish(self, messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
        """Merge all shards' softmax statistics into each token's loss and gradient coefficients.

        ``messages`` is every rank's output of ``statistics``, each starting with a header. ``out[tokens, RESULTS]``
        comes out the same on every rank. If a header is invalid, or the checksums differ, the loss, the entropy and
        ``INVERSE_SUM`` are NaN, and the weight is ``INVALID``.
        """

    def total(self, parts: Tensor, length: int | None, options: Options, loss: Tensor, factor: Tensor) -> Valid:
        """Reduce ``parts[..., n]``, whose rows each start with a loss and its weight, to the scalar ``loss``.

        The fp64 ``factor`` is what the sum was multiplied by, or 0 for a mean over no weight. With a ``length``, a
        header follows each weight, and both outputs are NaN unless the headers are valid, their ranges cover
        ``0:length``, and no weight is ``INVALID``. These ranks hold different tokens, so TOKENS is not compared.
        """

    def gradient(self, rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor) -> None:
        """Write the logits' gradient into ``out``; with no ``upstream``, their softmax.

        ``out`` has any strides, and may be the logits or of a narrower dtype. An ignored token gets zeros.
        """


def spreads(options: Options) -> bool:
    """Return whether the loss has a term for every class, as it has with label smoothing or soft labels."""
    return options.soft or options.label_smoothing > 0


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def row_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the outer, inner and column strides of ``[A, B, V]``. For ``[B, V]`` the outer stride is 0."""
    strides = tensor.stride()
    return strides if len(strides) == 3 else (0, *strides)
