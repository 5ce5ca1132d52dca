"""The autograd functions of the losses that take logits, as opposed to hidden states and a weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impls import kernels
from impls._core import first_order, token_shards
from impls._core.groups import Groups, all_gather
from impls._core.step_shards import StepShard
from impls._core.token_shards import TokenShard
from impls.kernels.interface import ENTROPY, LOSS, Upstream, working_dtype
from impls.kernels.options import Options

Outputs = tuple[Tensor, ...]


def token_results(
    logits: Tensor, soft_labels: Tensor | None, target: Tensor, groups: Groups, options: Options
) -> Tensor:
    """Return each token's loss and gradient coefficients, fp64 ``[..., RESULTS]``, outside autograd.

    ``logits`` are this rank's, ``[..., width]``. It takes one all-gather for each of the ``groups`` that shard the
    classes.
    """
    message = kernels.summarize(logits.detach(), soft_labels, target, options)
    return kernels.finish(all_gather(message, groups), target, options)


def with_predictions(outputs: Sequence[Tensor], results: Tensor, options: Options) -> Outputs:
    """Return ``outputs``, and after them each token's likeliest class if the caller asked for that."""
    return (*outputs, kernels.predictions(results)) if options.with_predictions else tuple(outputs)


def returned(outputs: Outputs) -> Any:
    """Return what a public loss does: its one output by itself, or the tuple of several."""
    return outputs[0] if len(outputs) == 1 else outputs


class Loss(torch.autograd.Function):
    """Reduce the per-token losses in ``results`` to the loss, and give the logits their gradient with no collective."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        soft_labels: Tensor | None,
        target: Tensor,
        results: Tensor,
        shard: TokenShard | StepShard | None,
        overwrite: bool,
        options: Options,
    ) -> Tensor:
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(logits.dtype), options)
        ctx.save_for_backward(logits, soft_labels, results, factor)
        ctx.own_range = (
            (shard.start, shard.local_length) if isinstance(shard, TokenShard) and options.reduction == "none" else None
        )
        ctx.overwrite, ctx.options = overwrite, options
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, soft_labels, results, factor = saved
        if ctx.own_range is not None:
            grad_loss = token_shards.own_grad_loss(grad_loss, *ctx.own_range)
        if grad_loss.ndim > 1:
            grad_loss = grad_loss.flatten()
        if ctx.overwrite:
            gradient = kernels.gradient_in_place(logits, results, Upstream(grad_loss, None, factor), ctx.options)
        else:
            gradient = kernels.gradient(logits, soft_labels, results, grad_loss, None, factor, ctx.options)
        return gradient, None, None, None, None, None, None


class LogProbs(torch.autograd.Function):
    """Return the log-probs and the entropy in ``results``, and give the logits their gradient with no collective."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, results: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, results)
        ctx.options = options
        return log_prob_outputs(results, working_dtype(logits.dtype))

    @staticmethod
    @first_order.backward
    def backward(
        ctx: Any, saved: tuple[Any, ...], grad_log_probs: Tensor, grad_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        logits, results = saved
        both = log_prob_upstream(grad_log_probs, grad_entropy, ctx.options)
        return kernels.gradient(logits, None, results, *both, ctx.options), None, None


def log_prob_outputs(results: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs and the entropy, each ``[...]`` in ``dtype``.

    ``results[..., RESULTS]`` holds each token's entropy and its cross-entropy, whose negative is the log-prob.
    """
    # Compiled by torch 2.11, a result that is also an intermediate, as after an idle cast, gets no gradient.
    return 0 - results[..., LOSS].to(dtype), results[..., ENTROPY].to(dtype, copy=True)


def log_prob_upstream(grad_log_probs: Tensor, grad_entropy: Tensor, options: Options) -> Upstream:
    """Convert the gradients of the log-probs and the entropy to flat gradients of the loss and the entropy.

    A log-prob is the negative of the cross-entropy loss, so its gradient is negated.
    """
    work = working_dtype(grad_log_probs.dtype)
    return Upstream(
        -grad_log_probs.flatten().to(work), grad_entropy.flatten().to(work) if options.with_entropy else None
    )
