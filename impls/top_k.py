"""Distillation from a teacher that arrives as its top k.

The student's row comes down to k logits and one sum, which the kernels of cross-entropy take: over all classes for
"raw", and over the others for "tail", so that a small tail is no difference from 1. The divergence of those few
numbers is taken in fp64.
"""

import math
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import dtensors, first_order, groups, kernels, validation
from impls.kernels import headers, pair_interface, torch_backend
from impls.kernels import interface as at
from impls.kernels.torch_pairs import terms, weighed
from impls.library import Op
from impls.options import MASKED, Options, check_float, check_ids, checked, mask_as_ids

KINDS = ("raw", "renormalised", "tail")
_PADDING = -1
_LARGEST_LOG_PROB = 0.01  # above 0 by more than any rounding


def vocab_parallel_top_k_distillation(
    student: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    top_k: str = "raw",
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
    """``vocab_parallel_distillation`` against k of the teacher's classes.

    One all-gather of k + 3 numbers per token forward, for any divergence, and no collective backward.

    Args:
        student: ``[..., width]``, this rank's columns.
        teacher_log_probs: ``[..., k]``, the same on every rank.
        teacher_ids: ``[..., k]``, their global class ids, which differ from each other, in any order. An id of
            -1 with a log-probability of ``-inf`` is padding.
        top_k: "raw" adds the divergence's terms of those k classes. "renormalised" takes both sides over the k
            alone. With "tail", one more class holds the rest.
        temperature: divides the student's logits; and the teacher's if "renormalised". Otherwise that would take the
            other classes, so the teacher's log-probabilities must have been made at this temperature.
    """
    student, group, vocab_start, vocab_size = dtensors.of_logits("student", student, group, vocab_start, vocab_size)
    ranks = groups.explicit(group)
    try:
        target = mask_as_ids("student", student, mask)
        _check_teacher(teacher_log_probs, teacher_ids, target)
        if top_k not in KINDS:
            raise ValueError(
                f"top_k must be 'raw', 'renormalised' or 'tail', got {top_k!r}; k is the teacher's last axis"
            )
        width = student.shape[-1]
        options = checked(
            student,
            None if ranks else width,
            divergence=divergence,
            beta=beta,
            ignore_index=MASKED,
            reduction=reduction,
            vocab_start=groups.shard_start(ranks, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), student)
        raise
    if validate:
        facts = {"the teacher's shape": list(teacher_ids.shape), "teacher_ids": teacher_ids, "mask": target}
        facts |= {"teacher_log_probs": teacher_log_probs, "top_k": top_k, "temperature": temperature}
        target = validation.agree(facts, options, ranks, target)

    teacher = teacher_log_probs.detach()
    message, columns = top_k_message(student.detach(), teacher, teacher_ids, target, top_k, options)
    results, slopes = top_k_results(groups.all_gather(message, ranks), teacher, target, top_k, options)
    return _Divergence.apply(student, results, slopes, columns, options)


def _check_teacher(log_probs: Tensor, ids: Tensor, target: Tensor) -> None:
    check_float("teacher_log_probs", log_probs, target.device)
    check_ids("teacher_ids", ids, target.device)
    if ids.shape != log_probs.shape or ids.ndim == 0 or ids.shape[:-1] != target.shape or ids.shape[-1] == 0:
        raise ValueError(
            f"teacher_log_probs and teacher_ids must both have the student's tokens, {list(target.shape)}, and then an "
            f"axis of k, at least 1; got {list(log_probs.shape)} and {list(ids.shape)}"
        )


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, student: Tensor, results: Tensor, slopes: Tensor, columns: Tensor, options: Options
    ) -> Tensor:
        loss, factor = kernels.reduce(results, at.working_dtype(student.dtype), options)
        ctx.save_for_backward(student, results, slopes, columns, factor)
        ctx.options = options
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], to_loss: Tensor) -> tuple[Tensor | None, ...]:
        return top_k_gradient(*saved, to_loss, ctx.options), None, None, None, None


@Op
def top_k_message(
    student: Tensor, teacher: Tensor, ids: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor]:
    """A message as ``kernels.summarize`` makes, and then the chosen logits, or 0; and their columns in this shard."""
    message, kept, width = _empty_message(ids, target), (target != MASKED).unsqueeze(-1), student.shape[-1]
    summary, chosen = message.split([len(message) - ids.numel(), ids.numel()])
    columns = (ids.long() - options.vocab_start).contiguous()
    if kind == "tail":
        kernels.write_header(target, options.vocab_start, width, options, summary)
        _write_statistics_without(student, columns, target, options, summary[at.HEADER :])
    else:  # no row of an ignored token is read
        reading = target if kind == "raw" else torch.full_like(target, MASKED)
        kernels.write_statistics(student, None, reading, width, options, summary)
        kernels.write_header(target, options.vocab_start, width, options, summary)

    chosen.zero_()
    if width:
        safe = columns.clamp(0, width - 1)
        chosen.view(ids.shape).copy_(student.gather(-1, safe).where(safe == columns, 0))
    kept = kept & ~((ids == _PADDING) & (teacher == -math.inf))
    chosen.masked_fill_((ids == _PADDING).flatten(), -math.inf)
    if ids.numel():
        lowest, summary[at.HIGHEST_ID] = ids.where(kept, 0).aminmax()
        summary[at.LOWEST_ID] = lowest.masked_fill(_is_malformed(teacher, ids, kept, kind, options), -1)
    return message, columns


@top_k_message.register_fake
def _(student: Tensor, teacher: Tensor, ids: Tensor, target: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return _empty_message(ids, target), target.new_empty(ids.shape)


def _empty_message(ids: Tensor, target: Tensor) -> Tensor:
    return target.new_empty(at.HEADER + target.numel() * (at.TARGET + 1) + ids.numel(), dtype=torch.float64)


def _is_malformed(teacher: Tensor, ids: Tensor, kept: Tensor, kind: str, options: Options) -> Tensor:
    """All ranks have the same teacher, so they can raise before the collective."""
    ordered = ids.where(kept, _PADDING).sort(-1).values
    repeats = ((ordered.diff(dim=-1) == 0) & (ordered[..., 1:] != _PADDING)).any()
    are_logits = ((teacher > _LARGEST_LOG_PROB) & kept).any() & (kind != "renormalised")
    if options.raises and repeats:
        raise ValueError("teacher_ids holds a class twice for one token: to pad, use the id -1 with -inf")
    if options.raises and are_logits:
        raise ValueError("teacher_log_probs holds a value above 0: logits will do only with top_k='renormalised'")
    return repeats | are_logits


def _write_statistics_without(student: Tensor, columns: Tensor, target: Tensor, options: Options, out: Tensor) -> None:
    """Of the rows with these columns masked, which takes a copy of a block at a time."""
    rows = kernels.as_rows(student, None, options).logits
    tokens = rows.shape[:-1]
    columns, target, out = (
        columns.view(*tokens, columns.shape[-1]),
        target.reshape(tokens),
        out.view(*tokens, at.TARGET + 1),
    )
    temperature = options.token_temperature
    for block in torch_backend.blocks(rows) if rows.numel() else [()]:
        if temperature is not None:
            options = options._replace(token_temperature=temperature.view(tokens)[block].flatten())
        copy = rows[block].clone(memory_format=torch.contiguous_format)
        _put(copy, columns[block], copy.new_full(columns[block].shape, -math.inf))
        kernels.write_statistics(copy, None, target[block], None, options, out[block])


def _put(rows: Tensor, columns: Tensor, values: Tensor) -> None:
    """Scatter the values whose columns exist, with no host sync: each of the others repeats a write that is made."""
    if not rows.numel():
        return
    safe = columns.clamp(0, rows.shape[-1] - 1)
    is_here = safe == columns
    first = is_here.byte().argmax(-1, keepdim=True)
    values = values.where(is_here, rows.gather(-1, safe))
    rows.scatter_(-1, safe.where(is_here, safe.gather(-1, first)), values.where(is_here, values.gather(-1, first)))


@Op
def top_k_results(
    messages: Tensor, teacher: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor]:
    """Results that make ``kernels.gradient`` right for the other classes; and the chosen ones' own gradients."""
    size = at.HEADER + target.numel() * (at.TARGET + 1)
    summaries, chosen = messages.view(-1, size + teacher.numel()).split([size, teacher.numel()], 1)
    # With every token ignored, the loss says only whether the headers are sound: it is 0 or NaN.
    results = kernels.finish(summaries.contiguous(), torch.full_like(target, MASKED), False, options)
    if options.raises:
        headers.check(
            summaries[:, : at.HEADER].tolist(), None, options, "teacher_ids", "padding with a log-prob of -inf"
        )
    field, kept = results.unsqueeze(-2).unbind(-1), (target != MASKED).unsqueeze(-1)
    chosen = chosen.sum(0).view(teacher.shape) + field[at.LOSS]

    student, teachers = _log_probabilities(chosen, teacher, field, kind)
    losses, flow = terms(options.divergence, student, teachers, options.beta)
    if options.divergence == pair_interface.REVERSE_KL:
        flow = flow + student.exp()
    total_flow = flow.sum(-1, keepdim=True)
    slopes = flow - weighed(student.exp(), total_flow)
    others = {"raw": -total_flow, "tail": slopes[..., -1:], "renormalised": torch.zeros_like(total_flow)}[kind]

    field[at.LOSS].add_(losses.sum(-1, keepdim=True).where(kept, 0))
    field[at.WEIGHT].copy_(kept)
    field[at.KEPT].copy_(kept & (others != 0))
    field[at.ON_SOFTMAX].copy_(others)
    field[at.ON_TARGET].zero_()
    return results, (slopes[..., : teacher.shape[-1]] * field[at.SCALE]).where(kept, 0).contiguous()


@top_k_results.register_fake
def _(messages: Tensor, teacher: Tensor, target: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return kernels.empty_results(target), messages.new_empty(teacher.shape)


def _log_probabilities(chosen: Tensor, given: Tensor, field: tuple[Tensor, ...], kind: str) -> tuple[Tensor, Tensor]:
    """The student's and the teacher's, over which the divergence runs."""
    teacher, scale, peak = given.double(), field[at.SCALE], field[at.ROW_PEAK]
    if kind == "raw":
        return (chosen - peak) * scale + field[at.INVERSE_SUM].log(), teacher
    origin = chosen.amax(-1, keepdim=True)
    if kind == "renormalised":
        teacher = teacher - teacher.amax(-1, keepdim=True)
        return ((chosen - origin) * scale).log_softmax(-1), (teacher * scale).log_softmax(-1)

    origin = torch.maximum(origin, peak)
    tail = (peak - origin) * scale - field[at.INVERSE_SUM].log()
    student = torch.cat([(chosen - origin) * scale, tail], -1).log_softmax(-1)
    # Where the student has no other class, a rest that is only the teacher's rounding must not make the loss infinite.
    rest = (1 - teacher.exp().sum(-1, keepdim=True)).clamp(min=0)
    rounding = torch.finfo(given.dtype).eps * (4 - weighed(teacher.exp(), teacher).sum(-1, keepdim=True))
    return student, torch.cat([teacher, rest.masked_fill((tail == -math.inf) & (rest < rounding), 0).log()], -1)


@Op
def top_k_gradient(
    student: Tensor,
    results: Tensor,
    slopes: Tensor,
    columns: Tensor,
    factor: Tensor | None,
    to_loss: Tensor,
    options: Options,
) -> Tensor:
    out = kernels.gradient(
        student, None, results, to_loss.flatten() if to_loss.ndim else to_loss, None, factor, options
    )
    shares = results[..., at.WEIGHT] if factor is None else results[..., at.WEIGHT] * factor
    _put(out, columns, weighed(weighed(shares, to_loss).unsqueeze(-1), slopes).to(out.dtype))
    return out


@top_k_gradient.register_fake
def _(student: Tensor, *others: object) -> Tensor:
    return student.new_empty(student.shape)
