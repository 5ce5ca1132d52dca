"""The top-k distillation kernels as custom ops. ``top_k_interface.py`` defines the arithmetic."""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, headers, torch_top_k
from impls.kernels import interface as at
from impls.kernels.library import Op, check_memory
from impls.kernels.options import MASKED, Options, class_ids
from impls.kernels.top_k_interface import KINDS, NO_ID, RENORMALISED, TAIL, Teacher


@Op
def top_k_message(
    student: Tensor, log_probs: Tensor, ids: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Build the flat fp64 buffer that this rank all-gathers for top-k distillation.

    It holds HEADER numbers for checking this rank's arguments, the student's softmax statistics, and the student's
    logits at the teacher's ids. Also returns those ids as columns of this shard, ``[tokens, k]``, and each token's most
    extreme id, ``[tokens]``, by which a bad one is reported.
    """
    check_memory("teacher_ids", ids)
    rows, teacher = kernels.as_rows(student, None, options), _as_teacher(log_probs, kind)
    ids = class_ids(ids).view(teacher.log_probs.shape)
    sorted_ids = ids.sort(-1).values
    backend = backends.load_top_k(options.backend, student.device)
    chosen, reported = backend.choose(rows.logits, teacher, ids, sorted_ids, target.contiguous(), options)
    if options.raises and (malformed := reported == -1).any():
        _raise_if_malformed(teacher, sorted_ids, malformed)

    if teacher.kind == TAIL:
        rows = rows._replace(left_out=sorted_ids)
    elif teacher.kind == RENORMALISED:  # no other class counts
        rows = rows._replace(logits=rows.logits[..., :0])
    summary = kernels.empty_message(target, options)
    statistics = backends.load(options.backend, student.device).statistics
    statistics(rows, reported, student.shape[-1], options._replace(ignore_index=NO_ID), summary)
    return torch.cat([summary, chosen.view(-1)]), ids - options.vocab_start, reported


@top_k_message.register_fake
def _(
    student: Tensor, log_probs: Tensor, ids: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = target.numel()
    size = kernels.message_size(target, options) + ids.numel()
    return (
        target.new_empty(size, dtype=torch.float64),
        target.new_empty(tokens, ids.shape[-1]),
        target.new_empty(tokens),
    )


def _as_teacher(log_probs: Tensor, kind: str) -> Teacher:
    check_memory("teacher_log_probs", log_probs)
    exact = log_probs.to(torch.float64, memory_format=torch.contiguous_format).contiguous()
    return Teacher(exact.view(-1, log_probs.shape[-1]), torch.finfo(log_probs.dtype).eps, KINDS.index(kind))


def _raise_if_malformed(teacher: Teacher, sorted_ids: Tensor, tokens: Tensor) -> None:
    """Raise if one of these tokens has a repeated id, or logits in place of log-probabilities.

    All ranks that share the classes hold the same teacher, so they can raise together before their all-gather.
    """
    if torch_top_k.has_repeats(sorted_ids)[tokens].any():
        raise ValueError("teacher_ids holds a class twice for one token: to pad, use the id -1 with -inf")
    if torch_top_k.has_logits(teacher)[tokens].any():
        raise ValueError("teacher_log_probs holds a value above 0: logits are accepted only with top_k='renormalised'")


@Op
def top_k_results(
    messages: Tensor, log_probs: Tensor, target: Tensor, kind: str, options: Options
) -> tuple[Tensor, Tensor]:
    """Compute each token's top-k divergence from ``messages``, all ranks' buffers from ``top_k_message``.

    Returns ``[..., RESULTS]``, each token's loss and the gradient coefficients of the classes outside the top k; and
    ``[tokens, k]``, the gradient of the student's logits at the teacher's ids.
    """
    size = kernels.message_size(target, options)
    summaries, chosen = messages.view(-1, size + log_probs.numel()).split([size, log_probs.numel()], 1)
    results = kernels.finish(summaries.contiguous(), torch.full_like(target, MASKED), False, options)
    if options.raises:
        exempt = "padding with a log-prob of -inf"
        headers.check(summaries[:, : at.HEADER].tolist(), None, options, "teacher_ids", exempt)
    backend = backends.load_top_k(options.backend, target.device)
    return results, backend.divergence(chosen, _as_teacher(log_probs, kind), target.contiguous(), options, results)


@top_k_results.register_fake
def _(messages: Tensor, log_probs: Tensor, target: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return kernels.empty_results(target), messages.new_empty(target.numel(), log_probs.shape[-1])


@Op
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


@top_k_gradient.register_fake
def _(student: Tensor, *others: object) -> Tensor:
    return student.new_empty(student.shape)
