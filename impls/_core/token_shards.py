"""Reducing losses whose tokens are spread over ranks, with one all-reduce for each group."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core import step_shards
from impls._core.groups import Groups, rank_and_size
from impls._core.slots import SLOT, SUMS, write_sums
from impls._core.step_shards import StepShard
from impls.kernels.interface import LOSS
from impls.kernels.library import Op
from impls.kernels.options import Options


class TokenShard(NamedTuple):
    """The groups that split the tokens, and this rank's range of a sequence of ``length`` (all 0 on a device mesh)."""

    groups: Groups
    start: int = 0
    local_length: int = 0
    length: int = 0
    counts: bool = True  # false if it holds a copy of another rank's tokens


def reduce(
    results: Tensor, target: Tensor, shard: TokenShard | StepShard | None, dtype: torch.dtype, options: Options
) -> tuple[Tensor, Tensor | None]:
    """Apply the reduction to the token losses of the ranks in ``shard``, or of this rank alone if it is None.

    Each row of ``results[..., n]`` starts with a token's loss and its weight in a mean. Returns the loss, and the
    factor that backward must multiply ``grad_loss`` by, or None if there is none.
    """
    if shard is None:
        return kernels.reduce(results, dtype, options)
    if isinstance(shard, StepShard):
        return step_shards.combine(results, target, shard, dtype, options)
    rank, ranks = rank_and_size(shard.groups)
    payload = rank_payload(
        results, target, rank, ranks, shard.start, shard.local_length, shard.length, shard.counts, options
    )
    for group in shard.groups:
        dist.all_reduce(payload, group=group)
    loss, factor = kernels.total(payload[: ranks * SLOT].view(ranks, SLOT), shard.length, dtype, options)
    if options.reduction == "none":
        loss = kernels.scaled(payload[ranks * SLOT :].view(shard.length, *target.shape[1:]), factor, dtype)
    return loss, factor


def check_combine(combine: str) -> None:
    if combine not in ("same", "mean"):
        raise ValueError(
            "combine must be 'same', for a trainer that sums gradients, or 'mean', for one that averages them; "
            f"got {combine!r}"
        )


def for_trainer(loss: Tensor, combine: str, ranks: int) -> Tensor:
    """Return the same loss. With ``combine="mean"``, multiply its gradient by ``ranks``, to undo the averaging."""
    return _LargerGradient.apply(loss, ranks) if combine == "mean" and ranks > 1 else loss


class _LargerGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, multiplier: int) -> Tensor:
        ctx.multiplier = multiplier
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.multiplier, None


def own_grad_loss(upstream: Tensor, start: int, local_length: int) -> Tensor:
    """Slice this rank's positions out of ``upstream[S, ...]``, the gradient of the whole sequence's losses."""
    # If the range does not fit, the gradient's factor is NaN already, so any value will do.
    return (
        upstream[start : start + local_length] if 0 <= start <= len(upstream) - local_length else upstream.new_ones(())
    )


@Op
def rank_payload(
    results: Tensor,
    target: Tensor,
    rank: int,
    ranks: int,
    start: int,
    local_length: int,
    length: int,
    counts: bool,
    options: Options,
) -> Tensor:
    """Build this rank's flat buffer for the all-reduce of the losses, which is 0 outside its own part.

    Each rank has SLOT numbers: its summed loss, its summed weight, and a summary of its arguments. With the reduction
    "none", the whole sequence's losses, ``[length, ...]``, follow.
    """
    payload = results.new_zeros(_payload_size(target, ranks, length, options))
    slot = payload[rank * SLOT :][:SLOT]
    if options.reduction == "none":  # the ranks' losses are joined, so their other axes must be alike
        options = options._replace(settings=f"{options.settings} {target.shape[1:]}")
    kernels.write_header(target, start, local_length, options, slot[SUMS:])
    if options.reduction != "none":
        write_sums(results, counts, slot)
    elif 0 <= start <= length - local_length:  # a bad range is reported from the headers
        payload[ranks * SLOT :].view(length, *target.shape[1:])[start : start + local_length] = results[..., LOSS]
    return payload


@rank_payload.register_fake
def _(
    results: Tensor,
    target: Tensor,
    rank: int,
    ranks: int,
    start: int,
    local_length: int,
    length: int,
    counts: bool,
    options: Options,
) -> Tensor:
    return results.new_empty(_payload_size(target, ranks, length, options))


def _payload_size(target: Tensor, ranks: int, length: int, options: Options) -> int:
    return ranks * SLOT + (length * math.prod(target.shape[1:]) if options.reduction == "none" else 0)
