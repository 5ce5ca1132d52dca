"""The cross-entropy of unsharded logits on a CPU, in one C call forward and one backward.

It gives the same bits as ``logits_autograd.Loss``. On small logits, the Python between separate kernels would be most
of the time, so this path does without the custom ops, and saves all that backward needs in one buffer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from impls import kernels
from impls._core import first_order
from impls.kernels import backends, headers, native_backend, torch_internals
from impls.kernels.interface import RESULTS
from impls.kernels.library import check_memory
from impls.kernels.options import Options


def fits(logits: Tensor, target: Tensor, options: Options) -> bool:
    """Return whether a call can take this path: eager, native, not fp64, and with nothing done to the results."""
    return (
        not is_dynamo_compiling()
        and options.token_weight is None
        and not options.with_predictions
        and logits.dtype != torch.float64
        and torch_internals.are_plain((logits, target, options.class_weight, options.token_temperature))
        and backends.load(options.backend, logits.device) is native_backend
    )


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, options: Options) -> Tensor:
        check_memory("the target", target)
        factor_and_results = target.new_empty(1 + target.numel() * RESULTS, dtype=torch.float64)
        loss = target.new_empty(target.shape if options.reduction == "none" else (), dtype=torch.float32)
        rows = kernels.as_rows(logits, None, options)
        if not native_backend.forward(rows, target, logits.size(-1), options, factor_and_results, loss):
            headers.require_valid(False, kernels.summarize(logits, None, target, options), 1, options)
        ctx.save_for_backward(logits, factor_and_results)
        ctx.options = options
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (logits, factor_and_results), options = saved, ctx.options
        if grad_loss.ndim > 1:
            grad_loss = grad_loss.flatten()
        if not torch_internals.are_plain((*saved, grad_loss)):
            factor, results = factor_and_results[0], factor_and_results[1:]
            return kernels.gradient(logits, None, results, grad_loss, None, factor, options), None, None
        check_memory("the upstream gradient", grad_loss)
        rows = kernels.as_rows(logits, None, options)
        out = torch.empty_like(logits, memory_format=torch.contiguous_format)
        native_backend.prefer_huge_pages(out)
        real = out if rows.logits is logits else kernels.real_columns(out, rows)
        native_backend.backward(rows, factor_and_results, grad_loss, options, real)
        return out, None, None


loss = torch_internals.bare_apply(_Loss)
