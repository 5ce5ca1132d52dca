"""Log-probabilities and entropy over each token's *candidates*: the k classes that top-k or top-p sampling kept."""

import math
from typing import Any

import torch
from torch import Tensor

from impls import kernels
from impls._core import first_order
from impls._core.first_order import Gradients
from impls._core.groups import Groups, all_gather
from impls._core.linear_agreement import first_all_gather
from impls._core.linear_autograd import finish_gradients, flat
from impls._core.logits_autograd import LogProbs, Outputs, with_predictions
from impls._core.prologue import Call, Head
from impls.kernels import candidate_ops, torch_backend
from impls.kernels.candidate_interface import IGNORED
from impls.kernels.options import Options
from impls.kernels.sparse_interface import NOTHING


def log_probs(head: Head, call: Call, candidates: Tensor, has_target: bool = True) -> Outputs:
    """Compute the targets' log-probs and the entropy, each ``[...]``, of a softmax over ``candidates[..., k]``."""
    options = call.options
    width = head.weight.shape[0] if head.is_fused else head.rows.shape[-1]
    columns, slots, header = candidate_ops.locate(candidates, call.target, has_target, width, options)
    if head.is_fused:
        logits = _Products.apply(head.rows, head.weight, head.bias, columns, head.groups, options)
    else:
        logits = _Gathered.apply(head.rows, columns, options)
    if options.token_temperature is not None:  # an ignored token's may be anything
        options = options._replace(token_temperature=options.token_temperature.where(slots != IGNORED, 1))
    of_rows = options._replace(with_predictions=False)  # the kernels would give a slot, not a class id
    likeliest = _likeliest(logits.detach(), columns, options) if options.with_predictions else None
    if options.softcap:  # the kernels would cap the -inf below too
        scales = torch_backend.token_scales(slots, options).to(logits.dtype).unsqueeze(-1)
        logits = options.softcap * torch.tanh(logits * scales / options.softcap)
        of_rows = of_rows._replace(softcap=0.0, temperature=1.0, token_temperature=None)
    logits = logits.masked_fill(columns == NOTHING, -math.inf)

    message = candidate_ops.candidate_message(logits.detach(), slots, header, likeliest, of_rows)
    if head.is_fused:
        messages = first_all_gather(message, call.target.numel(), call.schedule, head.groups, options)
    else:
        messages = all_gather(message, head.groups)
    if options.checks_on_host:
        messages = candidate_ops.check_candidates(messages, candidates, call.target, has_target, slots, options)
    of_the_shard = candidate_ops.of_slots(of_rows)._replace(
        vocab_size=options.vocab_size, with_predictions=options.with_predictions
    )
    results = kernels.finish(messages, slots.view(call.target.shape), of_the_shard)
    both = LogProbs.apply(logits.view(candidates.shape), results, candidate_ops.of_slots(of_rows))
    return with_predictions(both, results, options)


def _likeliest(logits: Tensor, columns: Tensor, options: Options) -> Tensor:
    """Return the largest of this shard's ``logits[tokens, k]`` and its lowest class id, fp64 ``[tokens, 2]``."""
    is_here = columns != NOTHING
    top = logits.masked_fill(~is_here, -math.inf).amax(-1, keepdim=True)
    ids = (columns + options.vocab_start).double().where(is_here & (logits == top), math.inf)
    return torch.cat([top.double(), ids.amin(-1, keepdim=True)], -1)


class _Gathered(torch.autograd.Function):
    """Gather ``logits[..., width]`` at ``columns[tokens, k]``. They are not saved, so they may be freed or changed."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, options: Options) -> Tensor:
        ctx.save_for_backward(columns)
        ctx.shape, ctx.dtype, ctx.backend = logits.shape, logits.dtype, options.backend
        return candidate_ops.gathered(logits, columns, options)

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], dlogits: Tensor) -> Gradients:
        gradient = candidate_ops.scattered(dlogits, saved[0], ctx.shape[-1], ctx.dtype, ctx.backend)
        return gradient.view(ctx.shape), None, None


class _Products(torch.autograd.Function):
    """Compute a linear head's logits at ``columns[tokens, k]`` alone. Backward all-reduces the hidden gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor, groups: Groups, options: Options
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, columns)
        ctx.needs, ctx.groups, ctx.backend = list(ctx.needs_input_grad[:3]), groups, options.backend
        return candidate_ops.products(flat(hidden), weight, bias, columns, options)

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], dlogits: Tensor) -> Gradients:
        hidden, weight, _, columns = saved
        sums = candidate_ops.product_gradients(flat(hidden), weight, columns, dlogits, ctx.needs, ctx.backend)
        return *finish_gradients(saved[:3], sums, ctx.needs, ctx.groups), None, None, None
