"""The top-k distillation kernels as torch ops, which are the reference. The native back end uses them too."""

import math

import torch
from torch import Tensor

from impls.kernels import checksums, headers
from impls.kernels import interface as at
from impls.kernels.interface import Upstream
from impls.kernels.options import MASKED, NO_ID, Options
from impls.kernels.pair_interface import REVERSE_KL
from impls.kernels.top_k_interface import LARGEST_TOTAL, PADDING, RAW, RENORMALISED, ROUNDED_DOWN, TAIL, Teacher
from impls.kernels.torch_backend import cap_derivative, capped, token_scales
from impls.kernels.torch_pairs import terms, weighted


def choose(
    logits: Tensor, teacher: Teacher, ids: Tensor, sorted_ids: Tensor, target: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    chosen = torch.zeros_like(teacher.log_probs)
    if width := logits.shape[-1]:
        columns = (ids - options.vocab_start).view(*logits.shape[:-1], ids.shape[-1])
        safe = columns.clamp(0, width - 1)
        chosen.view(columns.shape).copy_(logits.gather(-1, safe).where(safe == columns, 0))
    if options.softcap:
        chosen = capped(chosen, token_scales(target, options).unsqueeze(-1), options)
    chosen.masked_fill_(ids == PADDING, -math.inf)

    lowest, highest = ids.masked_fill((ids == PADDING) & (teacher.log_probs == -math.inf), 0).aminmax(dim=-1)
    reported = torch.where(lowest < 0, lowest.clamp(min=NO_ID + 1), highest)
    if teacher.kind != RENORMALISED:  # which accepts logits
        reported.masked_fill_((teacher.log_probs * ROUNDED_DOWN).exp().sum(-1) > LARGEST_TOTAL, headers.TOO_PROBABLE)
    reported.masked_fill_(has_repeats(sorted_ids), headers.REPEATED_ID)
    checksum = chosen.new_zeros(len(ids))
    if options.settings:
        checksum = checksums.total(checksums.terms(ids + teacher.log_probs.view(torch.int64)))
    return chosen, reported.masked_fill_(target.flatten() == MASKED, NO_ID), checksum


def has_repeats(sorted_ids: Tensor) -> Tensor:
    """Return a bool ``[tokens]``: whether a class id other than padding repeats in ``sorted_ids[tokens, k]``."""
    return ((sorted_ids.diff(dim=-1) == 0) & (sorted_ids[:, 1:] != PADDING)).any(-1)


def divergence(chosen: Tensor, teacher: Teacher, target: Tensor, options: Options, results: Tensor) -> Tensor:
    field, kept = results.view(-1, 1, at.RESULTS).unbind(-1), (target != MASKED).reshape(-1, 1)
    chosen = chosen.sum(0).view(teacher.log_probs.shape) + field[at.LOSS]

    student, teachers = _log_probabilities(chosen, teacher, field, options)
    losses, dlog_q = terms(options.divergence, student, teachers, options.beta)
    if options.divergence == REVERSE_KL:
        dlog_q = dlog_q + student.exp()
    total_dlog_q = dlog_q.sum(-1, keepdim=True)
    top_k_dlogits = dlog_q - weighted(student.exp(), total_dlog_q)
    others = {RAW: -total_dlog_q, TAIL: top_k_dlogits[:, -1:], RENORMALISED: torch.zeros_like(total_dlog_q)}[
        teacher.kind
    ]

    field[at.LOSS].add_(losses.sum(-1, keepdim=True).where(kept, 0))
    is_invalid = field[at.WEIGHT] == at.INVALID
    if options.divergence == REVERSE_KL and teacher.kind == TAIL:
        # One unit in the last place of each log-probability moves their total by this much.
        resolution = teacher.eps * weighted(teacher.log_probs.exp(), teacher.log_probs).sum(-1, keepdim=True).abs()
        is_invalid |= kept & (student[:, -1:].exp() > 0) & (teachers[:, -1:].exp() <= resolution)
    field[at.WEIGHT].copy_(kept).masked_fill_(is_invalid, at.INVALID)
    field[at.KEPT].copy_(kept & (others != 0))
    field[at.ON_SOFTMAX].copy_(others)
    field[at.ON_TARGET].zero_()
    top_k_dlogits = top_k_dlogits[:, : chosen.shape[-1]] * field[at.SCALE]
    if options.softcap:
        top_k_dlogits *= cap_derivative(chosen, options)
    return top_k_dlogits.where(kept, 0).contiguous()


def _log_probabilities(
    chosen: Tensor, teacher: Teacher, field: tuple[Tensor, ...], options: Options
) -> tuple[Tensor, Tensor]:
    """Return the student's and the teacher's log-probabilities, ``[tokens, k]``, or ``[tokens, k + 1]`` with a tail."""
    given, scale, peak = teacher.log_probs, field[at.SCALE], field[at.ROW_PEAK]
    unit = 1.0 if options.softcap else scale  # the student's capped logits are divided by the temperature already
    if teacher.kind == RAW:
        return (chosen - peak) * unit + field[at.INVERSE_SUM].log(), given
    origin = chosen.amax(-1, keepdim=True)
    if teacher.kind == RENORMALISED:
        given = given - given.amax(-1, keepdim=True)
        return ((chosen - origin) * unit).log_softmax(-1), (given * scale).log_softmax(-1)

    origin = torch.maximum(origin, peak)
    tail = (peak - origin) * unit - field[at.INVERSE_SUM].log()
    student = torch.cat([(chosen - origin) * unit, tail], -1).log_softmax(-1)
    # Where the student has no other class, a rest that is only the teacher's rounding must not make the loss infinite.
    rest = (1 - given.exp().sum(-1, keepdim=True)).clamp(min=0)
    rounding = teacher.eps * (4 - weighted(given.exp(), given).sum(-1, keepdim=True))
    return student, torch.cat([given, rest.masked_fill((tail == -math.inf) & (rest < rounding), 0).log()], -1)


def put(columns: Tensor, top_k_dlogits: Tensor, results: Tensor, upstream: Upstream, out: Tensor) -> None:
    """Scatter the top k's gradients into ``out[tokens, width]``.

    Filtering out the other shards' columns would be a host sync, so each of them repeats a valid write instead.
    """
    shares = results.view(-1, at.RESULTS)[:, at.WEIGHT] * (1 if upstream.factor is None else upstream.factor)
    values = weighted(shares.unsqueeze(-1), upstream.loss.unsqueeze(-1) * top_k_dlogits).to(out.dtype)
    safe = columns.clamp(0, out.shape[-1] - 1)
    is_here = safe == columns
    first = is_here.byte().argmax(-1, keepdim=True)
    values = values.where(is_here, out.gather(-1, safe))
    out.scatter_(-1, safe.where(is_here, safe.gather(-1, first)), values.where(is_here, values.gather(-1, first)))
