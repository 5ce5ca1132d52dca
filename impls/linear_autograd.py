"""What the fused linear losses share: their argument checks, and the two halves of their autograd."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from impls import linear_chunks, stats
from impls.options import check_float, check_integer, check_rows
from impls.shard import ClassShard


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, chunk_size: int) -> None:
    check_rows("hidden", hidden, target)
    if chunk_size is None:
        raise TypeError("chunk_size must be an integer, got None")
    check_integer("chunk_size", chunk_size, least=1)
    check_float("weight", weight, hidden.device)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape [classes, {hidden.shape[-1]}] for hidden states {list(hidden.shape)}, "
            f"got {list(weight.shape)}"
        )
    if product_dtype(weight) != product_dtype(hidden):
        raise TypeError(f"hidden has dtype {hidden.dtype} and weight {weight.dtype}; outside autocast they must match")
    if bias is not None:
        check_float("bias", bias, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [{len(weight)}], as the weight's rows, got {list(bias.shape)}")


def product_dtype(factor: Tensor) -> torch.dtype:
    """The dtype in which ``F.linear`` would take this factor."""
    device = factor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and factor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else factor.dtype


def forward(
    ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: ClassShard, chunk_size: int, loud: bool
) -> tuple[stats.Merged, Tensor]:
    """``ClassShard.merge`` of the head's logits, whose tokens ``shard`` has flat. One all-gather."""
    ctx.settings, ctx.groups = (*shard.settings(), product_dtype(hidden), chunk_size), shard.groups
    return shard.merge(linear_chunks.head_stats(flat(hidden), weight, bias, *shard.tensors(), *ctx.settings), loud)


def save(
    ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: ClassShard, peak: Tensor, *slopes: Tensor
) -> None:
    ctx.save_for_backward(hidden, weight, bias, *shard.tensors(), peak, *slopes)


def backward(ctx: Any, saved: tuple[Any, ...], needs: list[bool], *upstream: Tensor) -> list[Tensor | None]:
    """The gradients of the hidden states, weight and bias. One all-reduce, if the first is needed."""
    hidden, weight, bias, column, weights, inverse, peak, *slopes = saved
    coefficients = sum(stats.weigh(each, g.flatten()) for each, g in zip(slopes, upstream, strict=True))
    grads = linear_chunks.head_grads(
        flat(hidden), weight, bias, column, weights, inverse, *ctx.settings, peak, coefficients, needs
    )
    if needs[0]:
        for group in ctx.groups:
            dist.all_reduce(grads[0], group=group)
    return [
        grad.view(like.shape).to(like.dtype) if needed else None
        for grad, like, needed in zip(grads, (hidden, weight, bias), needs, strict=True)
    ]


def flat(hidden: Tensor) -> Tensor:
    return hidden.flatten(0, -2) if hidden.ndim > 1 else hidden.unsqueeze(0)
