"""The autograd functions of the fused losses. Each is given what forward has computed outside autograd.

``results`` is fp64 ``[..., RESULTS]``: each token's loss, and what backward needs to know of its softmax. ``needs``
says which of the hidden states, the weight and the bias get a gradient. No forward takes ``*args``, which Dynamo
miscounts under ``no_grad``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core import first_order, linear_tiles, token_shards
from impls._core.arguments import LinearInputs
from impls._core.first_order import Gradients
from impls._core.groups import Groups
from impls._core.linear_chunks import upstream_of_a_sum
from impls._core.linear_schedule import Schedule
from impls._core.linear_tiles import Kept, TiledLinear
from impls._core.logits_autograd import log_prob_outputs, log_prob_upstream
from impls._core.prologue import Call
from impls.kernels import torch_internals
from impls.kernels.interface import Upstream, working_dtype


class SinglePass(torch.autograd.Function):
    """Take the mean or sum of ``results``. Backward only scales the gradients that came with them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        results: Tensor,
        grad_hidden: Tensor,
        grad_weight: Tensor,
        grad_bias: Tensor,
    ) -> Tensor:
        return _reduced(ctx, call, results, (hidden, weight, bias, grad_hidden, grad_weight, grad_bias))

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        hidden, weight, bias, *gradients, mean_factor = saved
        factor = _from_a_scaled_sum(grad_loss, mean_factor, ctx.schedule)
        may_overwrite = _is_last_eager_backward()
        if ctx.needs[0] and ctx.groups:
            gradients[0] = gradients[0] if may_overwrite else gradients[0].clone()
            dist.all_reduce(gradients[0], group=ctx.groups[0])
        scaled: list[Tensor | None] = []
        for gradient, like, needed in zip(gradients, (hidden, weight, bias), ctx.needs, strict=True):
            if not needed:
                scaled.append(None)
            elif may_overwrite and gradient.dtype == like.dtype:
                scaled.append(gradient.mul_(factor).view(like.shape))
            else:
                scaled.append(kernels.scaled(gradient.view(like.shape), factor, like.dtype))
        return _of_all_inputs(ctx, scaled)


class TiledLoss(torch.autograd.Function):
    """Apply the reduction to ``results``. Backward takes the classes a tile at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        results: Tensor,
        kept: Tensor,
        grids: Tensor,
    ) -> Tensor:
        return _reduced(ctx, call, results, (hidden, weight, bias, results, kept, grids))

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        upstream, factor = Upstream(grad_loss.flatten() if grad_loss.ndim else grad_loss, factor=saved[-1]), None
        if ctx.schedule.gradient_scale != 1:
            upstream = upstream_of_a_sum(saved[3], ctx.schedule)
            factor = _from_a_scaled_sum(grad_loss, saved[-1], ctx.schedule)
        return _of_all_inputs(ctx, _tiled_gradients(ctx, saved[:-1], upstream, factor))


class TiledLogProbs(torch.autograd.Function):
    """Return the log-probs and the entropy in ``results``. ``FusedLinearForPPOFunction`` shares both methods."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        results: Tensor,
        kept: Tensor,
        grids: Tensor,
    ) -> tuple[Tensor, Tensor]:
        remember(ctx, call)
        ctx.save_for_backward(hidden, weight, bias, results, kept, grids)
        return log_prob_outputs(results, working_dtype(hidden.dtype))

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_log_probs: Tensor, grad_entropy: Tensor) -> Gradients:
        gradients = _tiled_gradients(ctx, saved, log_prob_upstream(grad_log_probs, grad_entropy, ctx.options))
        return _of_all_inputs(ctx, gradients)


def remember(ctx: Any, call: Call) -> None:
    """Store in ``ctx`` what every fused backward needs."""
    ctx.needs, ctx.groups, ctx.schedule = list(ctx.needs_input_grad[:3]), call.groups, call.schedule
    ctx.options = call.options


def _reduced(ctx: Any, call: Call, results: Tensor, saved: tuple[Any, ...]) -> Tensor:
    """Apply the reduction, and save ``saved``, which starts with the hidden states, and then the reduction's factor."""
    remember(ctx, call)
    loss, factor = token_shards.reduce(results, call.target, call.shard, working_dtype(saved[0].dtype), call.options)
    ctx.save_for_backward(*saved, factor)
    return loss


def flat(values: Tensor) -> Tensor:
    """Flatten the token axes: ``[..., n]`` to ``[tokens, n]``."""
    return values.flatten(0, -2) if values.ndim > 1 else values.unsqueeze(0)


def flattened(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LinearInputs:
    """Return a head's inputs as the loops take them: outside autograd, and with ``hidden`` as ``[tokens, D]``."""
    return LinearInputs(flat(hidden.detach()), weight.detach(), None if bias is None else bias.detach())


def finish_gradients(
    inputs: Sequence[Any], gradients: list[Tensor], needs: Sequence[bool], groups: Groups
) -> Gradients:
    """All-reduce the hidden states' gradient over ``groups``, and give each gradient its input's shape and dtype.

    ``inputs`` are the hidden states, the weight and the bias. A gradient that is not in ``needs`` becomes None.
    """
    if needs[0] and groups:
        dist.all_reduce(gradients[0], group=groups[0])
    return tuple(
        gradient.view(like.shape).to(like.dtype) if needed else None
        for gradient, like, needed in zip(gradients, inputs, needs, strict=True)
    )


def _from_a_scaled_sum(grad_loss: Tensor, mean_factor: Tensor, schedule: Schedule) -> Tensor:
    """Return the factor that turns the gradients under ``upstream_of_a_sum`` into the loss's."""
    return torch.where(mean_factor == 0, 0, grad_loss * mean_factor / schedule.gradient_scale)


def _tiled_gradients(ctx: Any, saved: tuple[Any, ...], upstream: Upstream, factor: Tensor | None = None) -> Gradients:
    given, results, kept, schedule = saved[:3], flat(saved[3]), Kept(*saved[4:]), ctx.schedule
    inputs, grad_logits = flattened(*given), None
    may_overwrite = _is_last_eager_backward() and torch_internals.are_plain((*saved, *upstream))
    if may_overwrite and linear_tiles.gradient_fits_in_place(kept, schedule):
        grad_logits = linear_tiles.gradient_in_place(len(inputs.weight), kept, results, upstream, schedule, ctx.options)

    def finished(needs: list[bool]) -> Gradients:
        if grad_logits is None:
            gradients = linear_tiles.tile_gradients(
                inputs, kept, results, upstream, needs, factor, schedule, ctx.options
            )
        else:
            linear = TiledLinear(inputs, schedule, holds_all=True)
            gradients = linear.backpropagate(lambda classes: grad_logits[:, classes], needs, factor)
        return finish_gradients(given, gradients, needs, ctx.groups)

    if not schedule.keeps_logits or torch.compiler.is_compiling():
        return finished(ctx.needs)
    # The hidden states go first, so that their fp32 sum is gone before the weight's gradient is made.
    return finished([ctx.needs[0], False, False])[0], *finished([False, *ctx.needs[1:]])[1:]


def _is_last_eager_backward() -> bool:
    """Return whether this backward may overwrite the tensors that forward made for it."""
    return not torch.compiler.is_compiling() and torch_internals.is_last_backward()


def _of_all_inputs(ctx: Any, gradients: Sequence[Tensor | None]) -> Gradients:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
