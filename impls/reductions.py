"""The mean of any per-token values over a batch that is split across ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import agreement, batches, token_shards
from impls._core.arguments import Keywords, check_float, check_plain, checked
from impls._core.step_shards import StepShard
from impls.kernels import headers
from impls.kernels.interface import INVALID, WEIGHT, working_dtype
from impls.kernels.library import Op
from impls.kernels.options import MASKED, Options


def reduce_tokens(
    values: Tensor,
    mask: Tensor | None,
    *,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    mean_over: str = "tokens",
    order: str = "contiguous",
    cu_seqlens: Tensor | None = None,
    count: Tensor | int | None = None,
    combine: str | None = None,
) -> Tensor:
    """Take the mean that one device would take of per-token values, such as a clipped PPO objective or a KL.

    Forward has at most an all-reduce of the sequences' lengths over ``sp_group``, and one of a few numbers per rank.
    Backward has no collective, and nothing makes the host wait for a GPU.

    Args:
        values: ``[B, S]``, this rank's rows and positions. ``B`` may be any number of axes.
        mask: shaped as ``values``, true or 1 where a token counts; None for all. A masked value adds nothing, even if
            it is NaN, and gets a gradient of 0.
        mean_over: "tokens"; or "sequences" for each row's or packed document's own mean, and then the mean over those
            that have a token that counts.
        count: the divisor, in place of this call's own: the number of tokens, or of sequences, in all micro-batches and
            on all ranks.

    The other arguments are those of ``next_token_cross_entropy``. Nothing is shifted.

    Returns:
        A scalar: fp64 for fp64 values, and fp32 otherwise. A mean over no tokens is NaN, with a gradient of 0.
    """
    target = _as_ids(values, mask)
    if mean_over == "sequences" and values.ndim > 2 and values.shape[-1] == 1:
        raise ValueError(
            f"the last axis of values must be the positions, but it has size 1 in {list(values.shape)}: squeeze it"
        )
    keywords = Keywords(ignore_index=MASKED, reduction="mean")
    batch = batches.Batch(
        sp_group=sp_group,
        dp_group=dp_group,
        num_tokens=count,
        combine=combine,
        order=order,
        cu_seqlens=cu_seqlens,
        mean_over=mean_over,
    )
    batches.check(batch, (), target, keywords, "count")
    options = checked(values.unsqueeze(-1), 1, keywords)
    if batch.dp or batch.sp:
        options = agreement.compared(options, target, keywords.temperature, batch.settings)
    target, shard, options = batches.shift_and_count(batch, (), target, 1, options)
    return _Mean.apply(values, target, shard, options)


def _as_ids(values: Tensor, mask: Tensor | None) -> Tensor:
    """Check the two tensors, and encode the mask as an int64 target: 0 where a token counts, else ``MASKED``."""
    check_float("values", values)
    if values.ndim == 0:
        raise ValueError("values must have an axis of positions, which comes last, but is a scalar")
    if mask is None:
        return values.new_zeros(values.shape, dtype=torch.int64)
    if check_plain("mask", mask, values.device).shape != values.shape:
        raise ValueError(f"mask must have the shape of values, {list(values.shape)}, got {list(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.where(mask, 0, MASKED).contiguous()
    return torch.where(mask == 1, 0, torch.where(mask == 0, MASKED, headers.BAD_MASK)).contiguous()


@Op
def weighted_values(values: Tensor, target: Tensor, options: Options) -> Tensor:
    """Return each token's weighted value and its weight, fp64 ``[tokens, 2]``. A bad mask raises, or gives NaN."""
    is_bad = target.flatten() < MASKED
    if options.raises:  # then any other fault has been reported already
        headers.require(~is_bad.any(), headers.FAULTS[headers.BAD_MASK], options)
    kept = target.flatten() != MASKED
    weights = kept.double() if options.token_count is None else options.token_count.where(kept, 0)
    terms = (values.flatten() * weights).where(kept, 0).masked_fill(is_bad, math.nan)
    return torch.stack([terms, weights.masked_fill(is_bad, INVALID)], -1)


@weighted_values.register_fake
def _(values: Tensor, target: Tensor, options: Options) -> Tensor:
    return values.new_empty(values.numel(), 2, dtype=torch.float64)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, target: Tensor, shard: StepShard | None, options: Options) -> Tensor:
        results = weighted_values(values, target, options)
        mean, factor = token_shards.reduce(results, target, shard, working_dtype(values.dtype), options)
        ctx.save_for_backward((results[:, WEIGHT] * factor).view(values.shape))
        ctx.dtype = values.dtype
        return mean

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = ctx.saved_tensors
        return (weights * upstream).masked_fill(weights == 0, 0).to(ctx.dtype), None, None, None
