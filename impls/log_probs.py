"""The targets' log-probabilities and the entropy, as policy-gradient training needs them."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import kernels
from impls._core import dtensors, first_order, groups, ignored, linear_autograd, linear_schedule, validation
from impls._core.arguments import check_rows, checked, mask_as_ids
from impls._core.groups import Groups
from impls._core.linear_autograd import Gradients
from impls._core.linear_schedule import Schedule, schedule_for
from impls._core.logits_autograd import token_results
from impls.kernels.interface import ENTROPY, LOSS, Upstream, working_dtype
from impls.kernels.options import MASKED, Options, class_ids


def vocab_parallel_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    return_entropy: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """``log_softmax(logits / temperature)`` at the targets, and on request the entropy, from one pass over the logits.

    One all-gather forward, and no collective backward. The logits may be a DTensor that shards the classes. The other
    arguments and the errors are those of ``vocab_parallel_cross_entropy``.

    Returns:
        The log-probabilities, or the pair ``(log_probs, entropy)``, each shaped as the target and differentiable: fp64
        for fp64 logits, and fp32 otherwise. Both are 0 for an ignored token. A ``-inf`` column adds no entropy.
    """
    logits, group, vocab_start, vocab_size = dtensors.of_logits("logits", logits, group, vocab_start, vocab_size)
    ranks, target = groups.explicit(group), dtensors.whole(target)
    try:
        check_rows("logits", logits, target)
        width = logits.shape[-1]
        options = checked(
            logits,
            None if ranks else width,
            ignore_index=ignore_index,
            vocab_start=groups.shard_start(ranks, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            validate=validate,
            backend=backend,
            with_entropy=bool(return_entropy),
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), logits)
        raise
    if validate:
        facts = {"the token shape": list(target.shape), "target": target, "temperature": temperature}
        target = validation.agree(facts, options, ranks, target)
    results = token_results(logits, None, class_ids(target), ranks, options.raises, options)
    both = _LogProbs.apply(logits, results, options)
    return both if return_entropy else both[0]


def vocab_parallel_entropy(
    logits: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    softcap: float | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The entropy of ``softmax(logits / temperature)`` for each token, or 0 where the bool ``mask`` is false.

    Otherwise it is as ``vocab_parallel_log_probs``.
    """
    logits, group, vocab_start, vocab_size = dtensors.of_logits("logits", logits, group, vocab_start, vocab_size)
    try:
        target = mask_as_ids("logits", logits, mask)
    except (TypeError, ValueError) as error:
        validation.refuse(error, groups.explicit(group) if validate else (), logits)
        raise
    return vocab_parallel_log_probs(
        logits,
        target,
        group=group,
        return_entropy=True,
        temperature=temperature,
        ignore_index=MASKED,
        softcap=softcap,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        validate=validate,
        backend=backend,
    )[1]


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    return_entropy: bool = False,
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    skip_ignored: bool | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """``vocab_parallel_log_probs`` of ``F.linear(hidden, weight, bias)``, with ``chunk_size`` rows of it at a time.

    Backward makes the chunks again. Forward has one all-gather, and backward one all-reduce of the hidden gradient.
    The other arguments are those of ``linear_cross_entropy``, DTensors included.
    """
    hidden, target, bias = dtensors.whole(hidden), dtensors.whole(target), dtensors.bias_like(bias, weight)
    group = groups.for_weight(group, weight)
    weight, group, vocab_start, vocab_size = dtensors.by_classes("weight", weight, 0, group, vocab_start, vocab_size)
    ranks = groups.explicit(group)
    try:
        linear_autograd.check_linear(hidden, weight, bias, target, chunk_size)
        options = checked(
            hidden,
            None if ranks else len(weight),
            ignore_index=ignore_index,
            vocab_start=groups.shard_start(ranks, len(weight), vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            validate=validate,
            backend=backend,
            with_entropy=bool(return_entropy),
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), hidden)
        raise
    schedule = schedule_for(target, chunk_size, skip_ignored, False, options)
    if validate:
        target = validation.agree(linear_schedule.facts(hidden, target, temperature, schedule), options, ranks, target)

    def of_tokens(hidden: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        return LinearLogProbs.apply(hidden, weight, bias, target, ranks, schedule, options)

    both = ignored.without(of_tokens, [hidden], class_ids(target), schedule.skips, options)
    return both if return_entropy else both[0]


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, results: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, results)
        ctx.options = options
        return outputs(results, working_dtype(logits.dtype))

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], to_log_probs: Tensor, grad_entropy: Tensor) -> Gradients:
        logits, results = saved
        both = upstream(to_log_probs, grad_entropy, ctx.options)
        return kernels.gradient(logits, None, results, *both, ctx.options), None, None


class LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        groups: Groups,
        schedule: Schedule,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        results = linear_autograd.token_results(ctx, hidden, weight, bias, target, groups, schedule, options)
        ctx.save_for_backward(hidden, weight, bias, results)
        ctx.needs = list(ctx.needs_input_grad[:3])
        return outputs(results, working_dtype(hidden.dtype))

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], to_log_probs: Tensor, grad_entropy: Tensor) -> Gradients:
        both = upstream(to_log_probs, grad_entropy, ctx.options)
        return *linear_autograd.recomputed_gradients(ctx, saved[:3], ctx.needs, saved[3], both), None, None, None, None


def outputs(results: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # Compiled by torch 2.11, a result that is also an intermediate, as after an idle cast, gets no gradient.
    return 0 - results[..., LOSS].to(dtype), results[..., ENTROPY].to(dtype, copy=True)


def upstream(to_log_probs: Tensor, grad_entropy: Tensor, options: Options) -> Upstream:
    work = working_dtype(to_log_probs.dtype)
    return Upstream(-to_log_probs.flatten().to(work), grad_entropy.flatten().to(work) if options.with_entropy else None)
