"""The distillation kernels as torch ops, which are the reference. They compute in fp64, so cancellation is harmless."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from impls.kernels import pair_interface as at
from impls.kernels import torch_backend
from impls.kernels.interface import HEADER, INVALID, Rows, Upstream, Valid
from impls.kernels.options import Options
from impls.kernels.torch_backend import Block


def statistics(rows: Rows, target: Tensor, options: Options, out: Tensor) -> None:
    tokens = rows.logits.shape[:-1]
    out, scales = out.view(*tokens, at.STATISTICS).zero_(), torch_backend.token_scales(target, options).view(*tokens, 1)
    out[..., : at.SUM_A].fill_(-math.inf)
    for block, student, teacher in _blocks(rows, scales, options):
        sides = torch.stack([student, teacher] if options.divergence == at.REVERSE_KL else [teacher, student])
        peaks = sides.amax(-1, keepdim=True)
        a, b = (sides - peaks.masked_fill(peaks == -math.inf, 0)).mul_(_unit(scales[block], options))
        cross = weighted(a.exp(), b - a if options.divergence != at.SOFT_CROSS_ENTROPY else b)
        out[block] = torch.stack([*peaks.squeeze(-1), a.exp().sum(-1), b.exp().sum(-1), cross.sum(-1)], -1)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
    messages = messages.view(ranks, -1)
    valid, _ = torch_backend.check_headers(messages[:, :HEADER], None, options)
    shards = messages[:, HEADER:].view(ranks, target.numel(), at.STATISTICS).movedim(-1, 0)
    kept, scale = torch_backend.kept_tokens(target, options), torch_backend.token_scales(target, options)
    own = options.divergence != at.SOFT_CROSS_ENTROPY

    peaks = shards[: at.SUM_A].amax(1)
    drops = ((peaks[:, None] - shards[: at.SUM_A]) * _unit(scale, options)).masked_fill(
        shards[: at.SUM_A] == -math.inf, 0
    )
    shrinks = torch.exp(-drops)
    sums = (shrinks * shards[at.SUM_A : at.CROSS]).sum(1).where(valid, math.nan)
    moved = shards[at.CROSS] + weighted(shards[at.SUM_A], own * drops[0] - drops[1])
    loss = (sums[1] / sums[0] if own else sums[1]).log() - weighted(shrinks[0], moved).sum(0) / sums[0]
    loss = (loss.clamp(min=0) if options.divergence != at.JSD else torch.zeros_like(loss)).where(kept, 0)

    student, teacher = (0, 1) if options.divergence == at.REVERSE_KL else (1, 0)
    sides = peaks[student], peaks[teacher], sums[student], sums[teacher]
    fields = [loss.where(valid, math.nan), kept.double().where(valid, INVALID), scale, *sides, loss]
    torch.stack(fields, -1, out=out.view(-1, at.RESULTS))
    return valid


def mixture(rows: Rows, results: Tensor, options: Options, out: Tensor) -> None:
    tokens = rows.logits.shape[:-1]
    out, results = out.view(*tokens, 2).zero_(), results.view(*tokens, 1, at.RESULTS)
    for block, student, teacher in _blocks(rows, results[..., at.SCALE], options):
        loss, dlog_q = terms(at.JSD, *_log_probabilities(student, teacher, results[block], options), options.beta)
        out[block] = torch.stack([loss.sum(-1), dlog_q.sum(-1)], -1).where(results[block][..., at.WEIGHT] != 0, 0)


def gradient(rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor) -> None:
    results, factor = results.view(-1, at.RESULTS), 1 if upstream.factor is None else upstream.factor
    multiplier, counts = results[:, at.SCALE] * factor * upstream.loss, results[:, at.WEIGHT] * factor != 0
    per_row = (*rows.logits.shape[:-1], 1)
    multiplier, counts, results = multiplier.view(per_row), counts.view(per_row), results.view(*per_row, at.RESULTS)
    for block, students, teachers in _blocks(rows, results[..., at.SCALE], options):
        student, teacher = _log_probabilities(students, teachers, results[block], options)
        if options.divergence in (at.FORWARD_KL, at.SOFT_CROSS_ENTROPY):
            dlogits = student.exp() - teacher.exp()
        else:
            _, dlog_q = terms(options.divergence, student, teacher, options.beta)
            dlogits = dlog_q - weighted(student.exp(), results[block][..., at.CENTRE])
        if options.softcap:
            dlogits *= torch_backend.cap_derivative(students, options)
        out[block] = (multiplier[block] * dlogits).where(counts[block], 0)


def terms(divergence: int, student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Compute each class's term of the divergence from both models' log-probabilities ``[..., n]``.

    Also returns the term's derivative by the student's log-probability. For the reverse KL that leaves out ``+ q``, the
    student's probability, which cancels over a whole softmax.
    """
    q, p = student.exp(), teacher.exp()
    if divergence == at.REVERSE_KL:
        term = weighted(q, student - teacher)
        return term, term
    if divergence != at.JSD:
        return weighted(p, teacher - student if divergence == at.FORWARD_KL else -student), -p
    mixed = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    dlog_q = (1 - beta) * weighted(q, student - mixed)
    return beta * weighted(p, teacher - mixed) + dlog_q, dlog_q


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Multiply ``weights`` by ``values``. A weight of 0 gives 0, even against an infinite value or a NaN."""
    return (weights * values).masked_fill_(weights == 0, 0)


def _unit(scale: Tensor, options: Options) -> Tensor | float:
    """Return the factor on a logit minus its row's maximum: ``scale`` (1 / temperature), or 1 with a soft cap.

    Capped logits have been divided by the temperature already.
    """
    return 1.0 if options.softcap else scale


def _blocks(rows: Rows, scales: Tensor, options: Options) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Yield each block of rows, with the student's and the teacher's logits in fp64 after any soft cap."""
    assert rows.soft_labels is not None
    for block in torch_backend.blocks(rows.logits):
        student = torch_backend.capped(rows.logits[block].double(), scales[block], options)
        yield block, student, torch_backend.capped(rows.soft_labels[block].double(), scales[block], options)


def _log_probabilities(student: Tensor, teacher: Tensor, results: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    field = results.unbind(-1)
    unit = _unit(field[at.SCALE], options)
    return (
        (student - field[at.STUDENT_PEAK]) * unit - field[at.STUDENT_SUM].log(),
        (teacher - field[at.TEACHER_PEAK]) * unit - field[at.TEACHER_SUM].log(),
    )
