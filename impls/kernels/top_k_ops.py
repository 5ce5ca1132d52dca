"""The top-k distillation kernels as custom ops. ``top_k_interface.py`` defines the arithmetic."""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, checksums, headers
from impls.kernels import interface as at
from impls.kernels.library import Op, check_memory, shape_preserving_op
from impls.kernels.options import MASKED, Options, class_ids
from impls.kernels.pair_interface import REVERSE_KL
from impls.kernels.top_k_interface import KINDS, RENORMALISED, TAIL, Teacher


@Op
def top_k_message(
    student: Tensor, log_probs: Tensor, ids: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Build the flat fp64 buffer that this rank all-gathers for top-k distillation.

    It holds HEADER numbers for checking this rank's arguments, the student's softmax statistics, and the student's
    logits at the teacher's ids. Also returns those ids as columns of this shard, ``[tokens, k]``; each token's most
    extreme id, ``[tokens]``, by which a bad one is reported; and each token's checksum of the teacher.
    """
    check_memory("teacher_ids", ids)
    rows, teacher = kernels.as_rows(student, None, options), _as_teacher(log_probs, kind)
    ids = class_ids(ids).view(teacher.log_probs.shape)
    sorted_ids = ids.sort(-1).values
    backend = backends.load_top_k(options.backend, student.device)
    chosen, reported, checksum = backend.choose(rows.logits, teacher, ids, sorted_ids, target.contiguous(), options)

    if teacher.kind == TAIL:
        rows = rows._replace(left_out=sorted_ids)
    elif teacher.kind == RENORMALISED:  # no other class counts
        rows = rows._replace(logits=rows.logits[..., :0])
    summary = kernels.empty_message(target)
    statistics = backends.load(options.backend, student.device).statistics
    statistics(rows, reported, student.shape[-1], checksums.of_reported_ids(options, checksum), summary)
    return torch.cat([summary, chosen.view(-1)]), ids - options.vocab_start, reported, checksum


@top_k_message.register_fake
def _(
    student: Tensor, log_probs: Tensor, ids: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens = target.numel()
    size = kernels.message_size(target) + ids.numel()
    return (
        target.new_empty(size, dtype=torch.float64),
        target.new_empty(tokens, ids.shape[-1]),
        target.new_empty(tokens),
        target.new_empty(tokens, dtype=torch.float64),
    )


def _as_teacher(log_probs: Tensor, kind: str) -> Teacher:
    check_memory("teacher_log_probs", log_probs)
    exact = log_probs.to(torch.float64, memory_format=torch.contiguous_format).contiguous()
    return Teacher(exact.view(-1, log_probs.shape[-1]), torch.finfo(log_probs.dtype).eps, KINDS.index(kind))


@Op
def top_k_results(
    messages: Tensor, log_probs: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor]:
    """Compute each token's top-k divergence from ``messages``, all ranks' buffers from ``top_k_message``.

    Returns ``[..., RESULTS]``, each token's loss and the gradient coefficients of the classes outside the top k; and
    ``[tokens, k]``, the gradient of the student's logits at the teacher's ids.
    """
    size, teacher, results = kernels.message_size(target), _as_teacher(log_probs, kind), kernels.empty_results(target)
    summaries, chosen = messages.view(-1, size + log_probs.numel()).split([size, log_probs.numel()], 1)
    kernels.write_results(
        summaries.contiguous(), torch.full_like(target, MASKED), options, results, headers.TEACHER_IDS
    )
    backend = backends.load_top_k(options.backend, target.device)
    top_k_dlogits = backend.divergence(chosen, teacher, target.contiguous(), options, results)
    if options.raises and options.divergence == REVERSE_KL and teacher.kind == TAIL:
        headers.require((results[..., at.WEIGHT] != at.INVALID).all(), headers.NO_TAIL, options)
    return results, top_k_dlogits


@top_k_results.register_fake
def _(messages: Tensor, log_probs: Tensor, target: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return kernels.empty_results(target), messages.new_empty(target.numel(), log_probs.shape[-1])


@shape_preserving_op
def top_k_gradient(
    student: Tensor,
    results: Tensor,
    top_k_dlogits: Tensor,
    columns: Tensor,
    factor: Tensor | None,
    grad_loss: Tensor,
    options: Options,
) -> Tensor:
    """Compute the student's gradient ``[..., width]``: first for all classes, then overwriting the top k's."""
    upstream = at.Upstream(grad_loss.flatten() if grad_loss.ndim else grad_loss, None, factor)
    out = kernels.gradient(student, None, results, *upstream, options)
    if out.numel():
        backend = backends.load_top_k(options.backend, student.device)
        backend.put(columns, top_k_dlogits, results, upstream, out.view(-1, out.shape[-1]))
    return out
