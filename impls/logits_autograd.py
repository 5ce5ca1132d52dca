"""Per-token losses of logits that exist in memory, tied into autograd."""

from typing import Any

import torch
from torch import Tensor

from impls import first_order, kernels, stats
from impls.library import is_direct
from impls.shard import ClassShard


def token_losses(logits: Tensor, shard: ClassShard, loud: bool, overwrite: bool = False) -> Tensor:
    """The fp64 loss ``[...]`` of ``logits[..., width]``. One all-gather forward, no collective backward."""
    rows, classes = merged_rows(logits, shard, loud)
    return attach(logits, shard, rows, shard.loss(rows, classes), overwrite)


def merged_rows(logits: Tensor, shard: ClassShard, loud: bool) -> tuple[stats.Merged, Tensor]:
    return shard.merge(kernels.row_stats(logits.detach(), *shard.tensors(), *shard.settings()), loud)


def attach(logits: Tensor, shard: ClassShard, rows: stats.Merged, output: stats.Output, overwrite: bool) -> Tensor:
    """``output.value``, with the gradient to ``logits`` that ``output.slopes`` describe."""
    # The compiler plans its own buffers.
    overwrite = overwrite and not torch.compiler.is_compiling()
    return _Attach.apply(
        logits, output.value, shard.slopes(output), rows.peak, *shard.tensors(), shard.settings(), overwrite
    )


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        value: Tensor,
        slopes: Tensor,
        peak: Tensor,
        column: Tensor,
        weights: Tensor | None,
        inverse_temperature: Tensor | None,
        settings: tuple[Any, ...],
        overwrite: bool,
    ) -> Tensor:
        ctx.save_for_backward(slopes, peak, logits, column, weights, inverse_temperature)
        ctx.settings, ctx.overwrite = settings, overwrite
        return value.clone()

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes, peak, *tensors = saved
        arguments: Any = (*tensors, *ctx.settings, peak, stats.weigh(slopes, upstream), True)
        if ctx.overwrite and is_direct(*arguments):
            grad = kernels.gradient(*arguments, overwrite=True)
        else:
            grad = kernels.row_grad(*arguments)
        return grad, *[None] * 8
