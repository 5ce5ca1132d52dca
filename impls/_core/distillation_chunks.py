"""The autograd functions of fused distillation, and their loops over chunks of tokens.

Each loop is a custom op, so that ``torch.compile`` cannot keep the logits for backward. It takes six ``factors``: the
student's hidden states ``[tokens, D]``, weight ``[width, D]`` and bias ``[width]``, and then the teacher's. ``needs``
says which of the student's three get a gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from impls import kernels
from impls._core import first_order, groups, linear_autograd, token_shards
from impls._core.groups import Groups, all_gather
from impls._core.linear_autograd import Gradients, product_dtype
from impls._core.linear_chunks import Chunk, Linear, all_gather_chunk, empty_gradients, flat, groups_named
from impls._core.linear_schedule import Schedule, first_all_gather
from impls._core.step_shards import StepShard
from impls.kernels import pair_interface as at
from impls.kernels import pairs
from impls.kernels.interface import HEADER, Upstream, working_dtype
from impls.kernels.library import Op
from impls.kernels.options import Options


class Recomputed(torch.autograd.Function):
    """Compute the loss in forward, and the logits again in backward: six matrix products, or eight for the JSD."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        target: Tensor,
        ranks: Groups,
        shard: StepShard | None,
        schedule: Schedule,
        options: Options,
    ) -> Tensor:
        ctx.chunking = product_dtype(hidden), product_dtype(teacher_hidden), schedule.chunk_size
        ctx.groups, ctx.options, ctx.needs = ranks, options, list(ctx.needs_input_grad[:3])
        factors = [flat(hidden), weight, bias, flat(teacher_hidden), teacher_weight, teacher_bias]
        message = pairs_message(factors, *ctx.chunking, target.flatten(), options)
        messages = first_all_gather(message, target.numel(), schedule, ranks, options)
        results = pairs.finish_pair(messages, target, options)
        if options.divergence == at.JSD:
            messages = all_gather(pairs_mixture(factors, *ctx.chunking, flat(results), options), ranks)
            results = pairs.with_mixture(results, messages, groups.rank_and_size(ranks)[1])
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, results, factor)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        hidden, weight, bias, teacher_hidden, *teachers_head, results, factor = saved
        factors = [flat(hidden), weight, bias, flat(teacher_hidden), *teachers_head]
        sums = pairs_gradients(
            factors, *ctx.chunking, ctx.needs, flat(results), grad_loss.flatten(), factor, ctx.options
        )
        return *linear_autograd.finished_gradients(sums, saved[:3], ctx.needs, ctx.groups), *[None] * 8


class SinglePass(torch.autograd.Function):
    """Compute a mean or sum and its gradients in forward, in four matrix products. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        target: Tensor,
        ranks: Groups,
        shard: StepShard | None,
        schedule: Schedule,
        options: Options,
    ) -> Tensor:
        ctx.needs, ctx.groups = list(ctx.needs_input_grad[:3]), ranks
        ctx.scale = linear_autograd.single_pass_scale(hidden, options)
        results, *sums = pairs_single_pass(
            [flat(hidden), weight, bias, flat(teacher_hidden), teacher_weight, teacher_bias],
            product_dtype(hidden),
            product_dtype(teacher_hidden),
            ctx.needs,
            target.flatten(),
            schedule.chunk_size,
            schedule.skips,
            ranks[0].group_name if ranks else None,
            ctx.scale,
            options,
        )
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, factor, *sums)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        return *linear_autograd.single_pass_gradients(ctx, saved, grad_loss), *[None] * 8


def _chunks(
    student: Linear, factors: Sequence[Any], dtype: torch.dtype, options: Options
) -> Iterator[tuple[Chunk, Tensor]]:
    """Yield each of the student's chunks, with the teacher's logits ``[chunk, width]`` for the same tokens."""
    teacher = Linear(factors[3], factors[4], factors[5], dtype, student.chunk_size)
    for own, teachers in zip(student.chunks(options), teacher.chunks(options), strict=True):
        yield own, teachers.logits


def _student(
    factors: Sequence[Any], dtype: torch.dtype, chunk_size: int, needs: Sequence[bool] = (False,) * 3
) -> Linear:
    return Linear(factors[0], factors[1], factors[2], dtype, chunk_size, needs)


@Op
def pairs_message(
    factors: list[Tensor | None],
    dtype: torch.dtype,
    teacher_dtype: torch.dtype,
    chunk_size: int,
    target: Tensor,
    options: Options,
) -> Tensor:
    """Compute both models' logits by chunks, and return the flat fp64 buffer that this rank all-gathers.

    The buffer holds HEADER numbers for checking this rank's arguments, then each token's STATISTICS softmax maxima and
    sums on this vocabulary shard. ``factors`` are the student's hidden states, weight and bias, then the teacher's.
    """
    student, message = _student(factors, dtype, chunk_size), pairs.empty_message(target)
    kernels.write_header(target, options.vocab_start, student.width, options, message)
    statistics = message[HEADER:].view(len(target), at.STATISTICS)
    for own, teacher in _chunks(student, factors, teacher_dtype, options):
        pairs.write_statistics(own.logits, teacher, target[own.tokens], own.options, statistics[own.tokens])
    return message


@pairs_message.register_fake
def _(
    factors: object, dtype: object, teacher_dtype: object, chunk_size: int, target: Tensor, options: Options
) -> Tensor:
    return pairs.empty_message(target)


@Op
def pairs_mixture(
    factors: list[Tensor | None],
    dtype: torch.dtype,
    teacher_dtype: torch.dtype,
    chunk_size: int,
    results: Tensor,
    options: Options,
) -> Tensor:
    """Recompute both models' logits, and return this shard's part of two JSD sums, ``[tokens * 2]``.

    The sums are each token's loss and the term that its gradient subtracts (``CENTRE``). ``factors`` are the student's
    hidden states, weight and bias, then the teacher's. ``results`` has each token's whole-vocabulary maxima and sums.
    """
    message = pairs.empty_mixture(results)
    for own, teacher in _chunks(_student(factors, dtype, chunk_size), factors, teacher_dtype, options):
        pairs.write_mixture(own.logits, teacher, results[own.tokens], own.options, message.view(-1, 2)[own.tokens])
    return message


@pairs_mixture.register_fake
def _(
    factors: object, dtype: object, teacher_dtype: object, chunk_size: int, results: Tensor, options: Options
) -> Tensor:
    return pairs.empty_mixture(results)


@Op
def pairs_gradients(
    factors: list[Tensor | None],
    dtype: torch.dtype,
    teacher_dtype: torch.dtype,
    chunk_size: int,
    needs: list[bool],
    results: Tensor,
    grad_loss: Tensor,
    factor: Tensor | None,
    options: Options,
) -> list[Tensor]:
    """Recompute both models' logits, and return the gradients of the student's hidden states, weight and bias.

    ``factors`` are those three tensors, then the teacher's. A gradient that ``needs`` does not ask for has size 0. It
    takes up to four matrix products.
    """
    student, grad_loss = _student(factors, dtype, chunk_size, needs), grad_loss.expand(len(results))
    for own, teacher in _chunks(student, factors, teacher_dtype, options):
        upstream = Upstream(grad_loss[own.tokens], None, factor)
        pairs.write_gradient(own.logits, teacher, results[own.tokens], upstream, own.options, student.dlogits(own))
        student.accumulate_gradients(own)
    return student.gradients


@pairs_gradients.register_fake
def _(
    factors: list[Tensor],
    dtype: torch.dtype,
    teacher_dtype: object,
    chunk_size: int,
    needs: list[bool],
    *others: object,
) -> list[Tensor]:
    return empty_gradients(factors[0], factors[1], dtype, needs)


@Op
def pairs_single_pass(
    factors: list[Tensor | None],
    dtype: torch.dtype,
    teacher_dtype: torch.dtype,
    needs: list[bool],
    target: Tensor,
    chunk_size: int,
    skips: bool,
    group_name: str | None,
    scale: float,
    options: Options,
) -> list[Tensor]:
    """Compute each token's divergence and the student's gradients in one loop over chunks of tokens.

    Returns ``[tokens, RESULTS]``, each token's loss and softmax normalisers, and then ``scale`` times the summed loss's
    gradients for the student's hidden states, weight and bias. ``factors`` are those three tensors, then the teacher's.
    With a group, each chunk has one all-gather, or two for the JSD.
    """
    ranks, schedule = groups_named(group_name), Schedule(chunk_size, skips, single_pass=True, reduces_hidden=needs[0])
    student, results = _student(factors, dtype, chunk_size, needs), _empty_results(target)
    upstream = Upstream(results.new_ones((), dtype=working_dtype(dtype)), factor=results.new_full((), scale))
    for own, teacher in _chunks(student, factors, teacher_dtype, options):
        ids = target[own.tokens]
        message = pairs.summarize_pair(own.logits, teacher, ids, own.options)
        messages = all_gather_chunk(message, own, len(target), schedule, ranks)
        own_results = pairs.finish_pair(messages, ids, own.options)
        if options.divergence == at.JSD:
            messages = all_gather(pairs.mixture(own.logits, teacher, own_results, own.options), ranks)
            own_results = pairs.with_mixture(own_results, messages, groups.rank_and_size(ranks)[1])
        results[own.tokens] = own_results
        if any(needs):
            pairs.write_gradient(own.logits, teacher, own_results, upstream, own.options, student.dlogits(own))
            student.accumulate_gradients(own)
    return [results, *student.gradients]


@pairs_single_pass.register_fake
def _(
    factors: list[Tensor], dtype: torch.dtype, teacher_dtype: object, needs: list[bool], target: Tensor, *others: object
) -> list[Tensor]:
    return [_empty_results(target), *empty_gradients(factors[0], factors[1], dtype, needs)]


def _empty_results(target: Tensor) -> Tensor:
    return target.new_empty(target.shape[0], at.RESULTS, dtype=torch.float64)
