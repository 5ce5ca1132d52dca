"""Distillation between two linear layers' outputs, neither of which is ever held whole.

As in ``linear_chunks.py``, the loops are ops over flat tokens. Each takes the six ``factors``: the student's hidden
states, weight and bias, and then the teacher's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import dtensors, first_order, groups, ignored, kernels, linear_autograd, validation
from impls.groups import Groups, all_gather
from impls.kernels import pair_interface as at
from impls.kernels import pairs
from impls.kernels.interface import HEADER, Upstream, working_dtype
from impls.library import Op
from impls.linear_autograd import Gradients, check_linear, product_dtype
from impls.linear_chunks import Chunk, Linear, empty_gradients, flat
from impls.options import MASKED, Options, check_float, checked, constant, mask_as_ids


def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    group: ProcessGroup | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    skip_ignored: bool | None = None,
    divergence: str = "forward_kl",
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``vocab_parallel_distillation`` of two ``F.linear``, with ``chunk_size`` rows of each at a time.

    Forward has one all-gather, or two for the JSD, which makes the chunks twice. Backward makes them again, and has
    one all-reduce, of the hidden gradient.

    Args:
        hidden, weight, bias: the student's, as in ``linear_cross_entropy``, DTensors included.
        teacher_hidden, teacher_weight, teacher_bias: the teacher's, with the same tokens and classes. Its hidden size
            and its dtype may differ from the student's. They get no gradient.

    The other arguments are those of the two functions named.
    """
    hidden, bias = dtensors.whole(hidden), dtensors.bias_like(bias, weight)
    teacher_hidden, teacher_bias = dtensors.whole(teacher_hidden), dtensors.bias_like(teacher_bias, teacher_weight)
    weight, group, vocab_start, vocab_size = dtensors.by_classes("weight", weight, 0, group, vocab_start, vocab_size)
    teacher_weight = dtensors.by_classes("teacher_weight", teacher_weight, 0, group, vocab_start, None).local
    ranks = groups.explicit(group)
    try:
        target = mask_as_ids("hidden", hidden, None if mask is None else dtensors.whole(mask))
        check_linear(hidden, weight, bias, target, chunk_size)
        _check_teacher(teacher_hidden, teacher_weight, teacher_bias, target, len(weight))
        options = checked(
            hidden,
            None if ranks else len(weight),
            divergence=divergence,
            beta=beta,
            ignore_index=None if mask is None else MASKED,
            reduction=reduction,
            vocab_start=groups.shard_start(ranks, len(weight), vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), hidden)
        raise
    skips, chunk = ignored.can_skip(target, skip_ignored, options), linear_autograd.chunk_size_for(hidden, chunk_size)
    if validate:
        target = validation.agree(linear_autograd.facts(hidden, target, temperature, skips), options, ranks, target)

    teachers_head = constant(teacher_weight), None if teacher_bias is None else constant(teacher_bias)

    def of_tokens(hidden: Tensor, teacher_hidden: Tensor, target: Tensor, options: Options) -> Tensor:
        return _Divergence.apply(hidden, weight, bias, teacher_hidden, *teachers_head, target, ranks, chunk, options)

    return ignored.without(of_tokens, [hidden, constant(teacher_hidden)], target, skips, options)


def _check_teacher(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: int) -> None:
    check_float("teacher_hidden", hidden, target.device)
    if hidden.ndim == 0 or hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"teacher_hidden must have the student's tokens, {list(target.shape)}, got {list(hidden.shape)}"
        )
    check_linear(hidden, weight, bias, target, None, "teacher_")
    if len(weight) != classes:
        raise ValueError(f"teacher_weight must have the student's {classes} classes on this rank, got {len(weight)}")


class _Divergence(torch.autograd.Function):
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
        chunk_size: int,
        options: Options,
    ) -> Tensor:
        ctx.chunking = product_dtype(hidden), product_dtype(teacher_hidden), chunk_size
        ctx.groups, ctx.options, ctx.needs = ranks, options, list(ctx.needs_input_grad[:3])
        factors = [flat(hidden), weight, bias, flat(teacher_hidden), teacher_weight, teacher_bias]
        message = pairs_message(factors, *ctx.chunking, target.flatten(), options)
        results = pairs.finish_pair(all_gather(message, ranks), target, options)
        if options.divergence == at.JSD:
            messages = all_gather(pairs_mixture(factors, *ctx.chunking, flat(results), options), ranks)
            results = pairs.with_mixture(results, messages, groups.position(ranks)[1])
        loss, factor = kernels.reduce(results, working_dtype(hidden.dtype), options)
        ctx.save_for_backward(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, results, factor)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], to_loss: Tensor) -> Gradients:
        hidden, weight, bias, teacher_hidden, *teachers_head, results, factor = saved
        factors = [flat(hidden), weight, bias, flat(teacher_hidden), *teachers_head]
        sums = pairs_gradients(factors, *ctx.chunking, ctx.needs, flat(results), to_loss.flatten(), factor, ctx.options)
        return *linear_autograd.finished_gradients(sums, saved[:3], ctx.needs, ctx.groups), *[None] * 7


def _chunks(
    student: Linear, factors: Sequence[Any], dtype: torch.dtype, options: Options
) -> Iterator[tuple[Chunk, Tensor]]:
    """Each of the student's chunks, with the teacher's logits for it."""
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
    """``pairs.summarize_pair`` of the logits. Two products."""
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
    """``pairs.mixture`` of the logits. Two products."""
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
    to_loss: Tensor,
    factor: Tensor | None,
    options: Options,
) -> list[Tensor]:
    """``pairs.pair_gradient`` of the logits, carried on to the student's ``empty_gradients``. Four products."""
    student, to_loss = _student(factors, dtype, chunk_size, needs), to_loss.expand(len(results))
    for own, teacher in _chunks(student, factors, teacher_dtype, options):
        upstream = Upstream(to_loss[own.tokens], None, factor)
        pairs.write_gradient(own.logits, teacher, results[own.tokens], upstream, own.options, student.to_logits(own))
        student.carry_back(own)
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
