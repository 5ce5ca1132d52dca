"""Fused distillation, computed from the student's and the teacher's logits of one chunk of tokens at a time.

Each loop is a custom op, so that ``torch.compile`` cannot keep the logits for backward. ``results`` is fp64
``[tokens, RESULTS]``: each token's loss, and both softmaxes' normalisers. ``needs`` says which of the student's hidden
states, weight and bias get a gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from impls import kernels
from impls._core import first_order, linear_chunks, token_shards
from impls._core.arguments import LinearInputs
from impls._core.first_order import Gradients
from impls._core.groups import all_gather, rank_and_size
from impls._core.linear_agreement import all_gather_chunk, first_all_gather, groups_of
from impls._core.linear_autograd import finish_gradients, flat, flattened, remember
from impls._core.linear_chunks import Chunk, ChunkedLinear
from impls._core.linear_schedule import Schedule
from impls._core.products import empty_gradients
from impls._core.prologue import Call
from impls.kernels import pairs
from impls.kernels.interface import HEADER, Upstream, working_dtype
from impls.kernels.library import Op
from impls.kernels.options import Options
from impls.kernels.pair_interface import JSD, RESULTS, STATISTICS


class Recomputed(torch.autograd.Function):
    """Compute the loss in forward, and the logits again in backward: six matrix products, or eight for the JSD."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher: LinearInputs, call: Call
    ) -> Tensor:
        target, schedule, options = call.target, call.schedule, call.options
        remember(ctx, call)
        both = flattened(hidden, weight, bias), flattened(*teacher)
        message = pairs_message(*both, target.flatten(), schedule, options)
        messages = first_all_gather(message, target.numel(), schedule, call.groups, options)
        results = pairs.finish_pair(messages, target, options)
        if options.divergence == JSD:
            messages = all_gather(pairs_mixture(*both, flat(results), schedule, options), call.groups)
            results = pairs.with_mixture(results, messages, rank_and_size(call.groups)[1])
        loss, factor = token_shards.reduce(results, target, call.shard, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, *teacher, results, factor)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        student, teacher, (results, factor) = flattened(*saved[:3]), flattened(*saved[3:6]), saved[6:]
        upstream = Upstream(grad_loss.flatten(), factor=factor)
        gradients = pairs_gradients(student, teacher, ctx.needs, ctx.schedule, flat(results), upstream, ctx.options)
        return *finish_gradients(saved[:3], gradients, ctx.needs, ctx.groups), None, None


@Op
def pairs_single_pass(
    student: LinearInputs,
    teacher: LinearInputs,
    target: Tensor,
    needs: list[bool],
    schedule: Schedule,
    options: Options,
) -> list[Tensor]:
    """Return ``results``, and then the summed loss's three gradients times ``schedule.gradient_scale``.

    With a group, each chunk has one all-gather, or two for the JSD.
    """
    linear, results = ChunkedLinear(student, schedule.dtype, schedule.chunk_size, needs), _empty_results(target)
    upstream, groups = linear_chunks.upstream_of_a_sum(results, schedule), groups_of(schedule)
    for chunk, teacher_logits in _chunks(linear, teacher, schedule, options):
        chunk_target = target[chunk.tokens]
        message = pairs.summarize_pair(chunk.logits, teacher_logits, chunk_target, chunk.options)
        messages = all_gather_chunk(message, chunk.tokens, len(target), schedule, chunk.options)
        chunk_results = pairs.finish_pair(messages, chunk_target, chunk.options)
        if options.divergence == JSD:
            messages = all_gather(pairs.mixture(chunk.logits, teacher_logits, chunk_results, chunk.options), groups)
            chunk_results = pairs.with_mixture(chunk_results, messages, rank_and_size(groups)[1])
        results[chunk.tokens] = chunk_results
        if any(needs):
            pairs.write_gradient(
                chunk.logits, teacher_logits, chunk_results, upstream, chunk.options, chunk.grad_logits
            )
            linear.backpropagate(chunk)
    return [results, *linear.gradients]


@pairs_single_pass.register_fake
def _(
    student: LinearInputs, teacher: object, target: Tensor, needs: list[bool], schedule: Schedule, options: Options
) -> list[Tensor]:
    return [_empty_results(target), *empty_gradients(student, needs)]


def _empty_results(target: Tensor) -> Tensor:
    return target.new_empty(target.shape[0], RESULTS, dtype=torch.float64)


@Op
def pairs_message(
    student: LinearInputs, teacher: LinearInputs, target: Tensor, schedule: Schedule, options: Options
) -> Tensor:
    """Return the flat fp64 buffer that this rank all-gathers, as ``pairs.summarize_pair`` does for whole logits.

    It holds HEADER numbers for checking this rank's arguments, then each token's softmax maxima and sums on this shard.
    """
    linear, message = ChunkedLinear(student, schedule.dtype, schedule.chunk_size), pairs.empty_message(target)
    kernels.write_header(target, options.vocab_start, len(student.weight), options, message)
    statistics = message[HEADER:].view(len(target), STATISTICS)
    for chunk, teacher_logits in _chunks(linear, teacher, schedule, options):
        tokens = chunk.tokens
        pairs.write_statistics(chunk.logits, teacher_logits, target[tokens], chunk.options, statistics[tokens])
    return message


@pairs_message.register_fake
def _(student: object, teacher: object, target: Tensor, *others: object) -> Tensor:
    return pairs.empty_message(target)


@Op
def pairs_mixture(
    student: LinearInputs, teacher: LinearInputs, results: Tensor, schedule: Schedule, options: Options
) -> Tensor:
    """Recompute both models' logits, and return this shard's part of two sums for each token, ``[tokens * 2]``.

    The sums are the JSD, and a term that its gradient subtracts.
    """
    message = pairs.empty_mixture(results)
    linear = ChunkedLinear(student, schedule.dtype, schedule.chunk_size)
    for chunk, teacher_logits in _chunks(linear, teacher, schedule, options):
        sums = message.view(-1, 2)[chunk.tokens]
        pairs.write_mixture(chunk.logits, teacher_logits, results[chunk.tokens], chunk.options, sums)
    return message


@pairs_mixture.register_fake
def _(student: object, teacher: object, results: Tensor, *others: object) -> Tensor:
    return pairs.empty_mixture(results)


@Op
def pairs_gradients(
    student: LinearInputs,
    teacher: LinearInputs,
    needs: list[bool],
    schedule: Schedule,
    results: Tensor,
    upstream: Upstream,
    options: Options,
) -> list[Tensor]:
    """Recompute both models' logits, and return the gradients of the student's hidden states, weight and bias."""
    linear = ChunkedLinear(student, schedule.dtype, schedule.chunk_size, needs)
    grad_loss = upstream.loss.expand(len(results))
    for chunk, teacher_logits in _chunks(linear, teacher, schedule, options):
        chunk_results, of_chunk = results[chunk.tokens], Upstream(grad_loss[chunk.tokens], factor=upstream.factor)
        pairs.write_gradient(chunk.logits, teacher_logits, chunk_results, of_chunk, chunk.options, chunk.grad_logits)
        linear.backpropagate(chunk)
    return linear.gradients


@pairs_gradients.register_fake
def _(student: LinearInputs, teacher: object, needs: list[bool], schedule: Schedule, *others: object) -> list[Tensor]:
    return empty_gradients(student, needs)


def _chunks(
    student: ChunkedLinear, teacher: LinearInputs, schedule: Schedule, options: Options
) -> Iterator[tuple[Chunk, Tensor]]:
    """Yield each of the student's chunks, with the teacher's logits ``[chunk, width]`` for the same tokens."""
    teacher_chunks = ChunkedLinear(teacher, schedule.teacher_dtype, schedule.chunk_size).chunks(options)
    for chunk, teacher_chunk in zip(student.chunks(options), teacher_chunks, strict=True):
        yield chunk, teacher_chunk.logits
