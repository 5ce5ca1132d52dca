"""The autograd functions of the fused linear losses, and the argument checks that they share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core import first_order, linear_chunks, token_shards
from impls._core.arguments import check_float, check_integer, check_rows
from impls._core.groups import Groups
from impls._core.linear_chunks import flat
from impls._core.linear_schedule import Schedule, first_all_gather
from impls._core.logits_autograd import log_prob_outputs, log_prob_upstream
from impls._core.step_shards import StepShard
from impls.kernels import torch_internals
from impls.kernels.interface import Upstream, working_dtype
from impls.kernels.options import Options
from impls.kernels.pair_interface import REVERSE_KL

Gradients = tuple[Tensor | None, ...]
Factors = tuple[Tensor, Tensor, Tensor | None]  # hidden states [..., D], weight [width, D] and bias [width]


def check_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, chunk_size: int | None, whose: str = ""
) -> None:
    """Raise unless ``hidden[..., D]``, ``weight[width, D]``, ``bias[width]`` and ``target[...]`` fit together.

    ``whose`` goes before each name in the error message, as in "teacher_weight".
    """
    check_rows(f"{whose}hidden", hidden, target)
    check_integer("chunk_size", chunk_size, least=1)
    check_float(f"{whose}weight", weight, hidden.device)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{whose}weight must have shape [classes, {hidden.shape[-1]}] for hidden states {list(hidden.shape)}, "
            f"got {list(weight.shape)}"
        )
    if product_dtype(weight) != product_dtype(hidden):
        raise TypeError(
            f"{whose}hidden has dtype {hidden.dtype} and {whose}weight {weight.dtype}; outside autocast they must match"
        )
    if bias is not None:
        check_float(f"{whose}bias", bias, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{whose}bias must have shape [{len(weight)}], as the weight's rows, got {list(bias.shape)}"
            )


def product_dtype(factor: Tensor) -> torch.dtype:
    """Return the dtype in which ``F.linear`` would multiply this tensor, under the current autocast."""
    device = factor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and factor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else factor.dtype


def takes_single_pass(hidden: Tensor, recompute: bool, is_weighted: bool, options: Options) -> bool:
    """Return whether a fused loss computes its gradients in forward, and so need not recompute the logits.

    All ranks must agree, so the answer does not depend on which inputs require a gradient. In fp16, a single pass
    rounds the logits' gradient before the loss scale is known. To avoid underflow it scales that gradient by its known
    maximum, 1 / temperature, so it is used only with options under which that maximum holds, and not if the
    tokens' losses get weights (``is_weighted``), which may all be tiny.
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    # The reverse KL's gradient grows with log(q / p).
    has_known_maximum = options.class_weight is None and not options.z_loss and options.divergence != REVERSE_KL
    differs_by_token = is_weighted or options.token_temperature is not None
    can_scale = (has_known_maximum and not differs_by_token) or product_dtype(hidden) != torch.float16
    return torch.is_grad_enabled() and not recompute and options.reduction != "none" and can_scale


def single_pass_scale(hidden: Tensor, options: Options) -> float:
    """Return the factor that lifts an fp16 gradient of the logits to at most 2^15, or 1 for any other dtype."""
    return 2.0**15 * options.temperature if product_dtype(hidden) == torch.float16 else 1.0


def token_results(
    ctx: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    groups: Groups,
    schedule: Schedule,
    options: Options,
) -> Tensor:
    """Return each token's loss and gradient coefficients, fp64 ``[..., RESULTS]``, for a linear head.

    It takes one all-gather over ``groups``, and stores in ``ctx`` the dtype, groups, chunk size and options with which
    backward recomputes the logits.
    """
    chunk_size = schedule.chunk_size
    ctx.dtype, ctx.groups, ctx.chunk_size, ctx.options = product_dtype(hidden), groups, chunk_size, options
    message = linear_chunks.linear_message(flat(hidden), weight, bias, target.flatten(), ctx.dtype, chunk_size, options)
    messages = first_all_gather(message, target.numel(), schedule, groups, options)
    return kernels.finish(messages, target, options)


def recomputed_gradients(
    ctx: Any, inputs: tuple[Any, ...], needs: list[bool], results: Tensor, upstream: Upstream
) -> Gradients:
    """Recompute the logits, and return the gradients of ``inputs``: the hidden states, weight and bias.

    ``ctx`` and ``results`` come from ``token_results``. The hidden gradient, if it is needed, takes one all-reduce.
    """
    hidden, weight, bias = inputs
    sums = linear_chunks.linear_gradients(
        flat(hidden), weight, bias, ctx.dtype, needs, ctx.chunk_size, flat(results), *upstream, ctx.options
    )
    return finished_gradients(sums, inputs, needs, ctx.groups)


def finished_gradients(sums: list[Tensor], inputs: tuple[Any, ...], needs: list[bool], groups: Groups) -> Gradients:
    """All-reduce the hidden states' gradient over ``groups``, and return all three gradients for autograd.

    ``sums`` are the gradients of ``inputs``: the hidden states, weight and bias. Each gets its input's shape and dtype,
    or becomes None where ``needs`` is false.
    """
    if needs[0]:
        for group in groups:
            dist.all_reduce(sums[0], group=group)
    return tuple(
        summed.view(like.shape).to(like.dtype) if needed else None
        for summed, like, needed in zip(sums, inputs, needs, strict=True)
    )


def single_pass_gradients(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
    """Return the hidden, weight and bias gradients that forward computed, scaled by ``grad_loss``.

    If the vocabulary is sharded, the hidden states' gradient is all-reduced first. ``saved`` holds the hidden states,
    the weight and the bias, then the mean's factor, then the three gradients.
    """
    inputs, factor, sums = saved[:3], saved[3], list(saved[4:])
    factor = torch.where(factor == 0, 0, grad_loss * factor / ctx.scale)
    may_overwrite = not torch.compiler.is_compiling() and torch_internals.is_last_backward()
    if ctx.needs[0] and ctx.groups:
        sums[0] = sums[0] if may_overwrite else sums[0].clone()
        dist.all_reduce(sums[0], group=ctx.groups[0])

    def finished(summed: Tensor, like: Tensor) -> Tensor:
        if may_overwrite and summed.dtype == like.dtype:
            return summed.mul_(factor).view(like.shape)
        return kernels.scaled(summed.view(like.shape), factor, like.dtype)

    each = zip(sums, inputs, ctx.needs, strict=True)
    return tuple([finished(summed, like) if needed else None for summed, like, needed in each])


class Recomputed(torch.autograd.Function):
    """Compute the cross-entropy in forward, and the logits again in backward: four matrix products in all."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        groups: Groups,
        shard: StepShard | None,
        schedule: Schedule,
        options: Options,
    ) -> Tensor:
        results = token_results(ctx, hidden, weight, bias, target, groups, schedule, options)
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, results, factor)
        ctx.needs = list(ctx.needs_input_grad[:3])
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        results, factor = saved[3:]
        upstream = Upstream(grad_loss.flatten(), None, factor)
        return *recomputed_gradients(ctx, saved[:3], ctx.needs, results, upstream), *[None] * 5


class SinglePass(torch.autograd.Function):
    """Compute a mean or sum and its gradients in forward, in three matrix products. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        groups: Groups,
        shard: StepShard | None,
        schedule: Schedule,
        options: Options,
    ) -> Tensor:
        ctx.needs, ctx.groups, ctx.scale = list(ctx.needs_input_grad[:3]), groups, single_pass_scale(hidden, options)
        results, *sums = linear_chunks.linear_single_pass(
            flat(hidden),
            weight,
            bias,
            product_dtype(hidden),
            ctx.needs,
            target.flatten(),
            schedule.chunk_size,
            schedule.skips,
            groups[0].group_name if groups else None,
            ctx.scale,
            options,
        )
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, factor, *sums)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        return *single_pass_gradients(ctx, saved, grad_loss), *[None] * 5


def log_probs_forward(
    ctx: Any, factors: Factors, target: Tensor, groups: Groups, schedule: Schedule, options: Options
) -> tuple[Tensor, Tensor]:
    """Compute the targets' log-probs and the entropy, each ``[...]`` in the working dtype, in an autograd forward.

    ``factors`` are the hidden states, the weight and the bias, which must be the function's first inputs.
    """
    results = token_results(ctx, *factors, target, groups, schedule, options)
    ctx.save_for_backward(*factors, results)
    ctx.needs = list(ctx.needs_input_grad[:3])
    return log_prob_outputs(results, working_dtype(factors[0].dtype))


def log_probs_backward(ctx: Any, saved: tuple[Any, ...], grad_log_probs: Tensor, grad_entropy: Tensor) -> Gradients:
    """Return the hidden, weight and bias gradients of ``log_probs_forward``, then None for each other input."""
    upstream = log_prob_upstream(grad_log_probs, grad_entropy, ctx.options)
    gradients = recomputed_gradients(ctx, saved[:3], ctx.needs, saved[3], upstream)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)
