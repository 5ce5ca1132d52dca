"""Row statistics: their exchange between ranks, their merge, and what follows from them.

Everything here has one number per token and is fp64, so it adds no rounding to the kernels'.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from impls.groups import Groups, all_gather
from impls.kernels import interface as at


class Merged(NamedTuple):
    """The statistics of whole rows. ``peak`` and ``log_sum`` stay apart: adding them would round."""

    peak: Tensor  # as the kernels measure it: before the temperature, unless there is a soft cap
    scale: Tensor | None  # what turns the peak's units into logits
    sum: Tensor
    log_sum: Tensor
    nll: Tensor  # -log p[target]
    spread: Tensor | None  # sum(-w * log p)
    mass: Tensor | None  # sum(w)
    moment: Tensor | None  # entropy - log_sum


class Output(NamedTuple):
    """A number for each token, and the gradient kernel's coefficients for an upstream gradient of 1."""

    value: Tensor  # [...]
    slopes: Tensor  # [4, ...]


def exchange(stats: Tensor, header: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """Every rank's statistics ``[ranks, planes, ...]`` and header, from one all-gather."""
    if not groups:
        return stats.unsqueeze(0), header.unsqueeze(0)
    gathered = all_gather(torch.cat([header, stats.flatten()]), groups)
    return gathered[:, len(header) :].reshape(len(gathered), *stats.shape), gathered[:, : len(header)]


def merge(shards: Tensor, scale: Tensor | None, spread: bool, moment: bool, spoiler: Tensor) -> Merged:
    """Merge ``shards[ranks, planes, ...]``, and multiply the sums by ``spoiler``: 1, or NaN.

    All ranks do the same arithmetic on the same numbers in rank order, so they hold the same bits.
    """
    plane = shards.unbind(1)
    peak = plane[at.PEAK].amax(0)
    drop, margin = peak - plane[at.PEAK], peak - plane[at.TARGET].sum(0)
    if scale is not None:
        drop, margin = drop * scale, margin * scale
    shrink = torch.exp(-drop)
    total = (shrink * plane[at.SUM]).sum(0) * spoiler
    log_sum = total.log()
    merged_spread = mass = merged_moment = None
    if spread or moment:
        drop = drop.masked_fill(drop == math.inf, 0)  # a shard that is empty, or all -inf
    if spread:
        mass = plane[at.MASS].sum(0)
        merged_spread = (plane[at.SPREAD] + plane[at.MASS] * drop).sum(0) + mass * log_sum
    if moment:
        merged_moment = (shrink * plane[at.MOMENT] + shrink * drop * plane[at.SUM]).sum(0) / total
    return Merged(peak, scale, total, log_sum, margin + log_sum, merged_spread, mass, merged_moment)


def loss(rows: Merged, on_target: Tensor | None, on_spread: Tensor | None, z_loss: float, kept: Tensor) -> Output:
    """``on_target * nll + on_spread * spread + z_loss * lse^2`` where ``kept``, and 0 elsewhere."""
    zero = torch.zeros_like(rows.sum)
    value, on_softmax = (zero, zero) if on_target is None else (on_target * rows.nll, on_target)
    on_weight = zero
    if on_spread is not None:
        assert rows.spread is not None
        assert rows.mass is not None
        on_weight = zero + on_spread
        value, on_softmax = value + on_spread * rows.spread, on_softmax + on_spread * rows.mass
    if z_loss:
        lse = rows.log_sum + (rows.peak if rows.scale is None else rows.peak * rows.scale)
        value, on_softmax = value + z_loss * lse * lse, on_softmax + 2 * z_loss * lse
    slopes = torch.stack([on_softmax / rows.sum, zero if on_target is None else on_target, on_weight, zero])
    return Output(torch.where(kept, value, 0), torch.where(kept, slopes, 0))


def entropy(rows: Merged) -> Output:
    """Its gradient is ``-p * (log p + entropy)``, in which the two ``log_sum`` cancel."""
    assert rows.moment is not None
    zero = torch.zeros_like(rows.sum)
    return Output(rows.log_sum + rows.moment, torch.stack([-rows.moment / rows.sum, zero, zero, -1 / rows.sum]))


def weigh(slopes: Tensor, upstream: Tensor) -> Tensor:
    """The coefficients for an upstream gradient. A factor of 0 wins over one that isn't finite."""
    return torch.where((slopes == 0) | (upstream == 0), 0, slopes * upstream)
