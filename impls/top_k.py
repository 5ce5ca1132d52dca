"""Distillation from a teacher that is given as the log-probabilities and ids of its k likeliest classes."""

import functools
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import first_order, groups, prologue, token_shards
from impls._core.arguments import Keywords, check_float, check_ids
from impls._core.batches import Batch
from impls._core.step_shards import StepShard
from impls._core.validation import Facts
from impls.kernels import checksums, top_k_ops
from impls.kernels import interface as at
from impls.kernels.options import MASKED, Options
from impls.kernels.top_k_interface import KINDS


def vocab_parallel_top_k_distillation(
    student: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    num_tokens: Tensor | int | None = None,
    combine: str | None = None,
    top_k: str = "raw",
    divergence: str = "forward_kl",
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    softcap: float | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute the divergence between a student's sharded logits and a teacher's k likeliest classes.

    One all-gather of k + 8 numbers per token forward, for any divergence, and no collective backward.

    Args:
        student: ``[..., width]``, this rank's columns.
        teacher_log_probs: ``[..., k]``, the same on every rank.
        teacher_ids: ``[..., k]``, their global class ids, which differ from each other, in any order. An id of
            -1 with a log-probability of ``-inf`` is padding.
        top_k: "raw" sums the divergence over those k classes. "renormalised" first normalises both models over them.
            "tail" adds one class for the remaining probability.
        temperature: divides the student's logits, and with "renormalised" the teacher's too. Otherwise the teacher
            cannot be rescaled, so its log-probabilities must already be at this temperature.
        softcap: then maps the student's logits to ``softcap * tanh(x / softcap)``. Log-probabilities cannot be capped
            afterwards, so make the teacher's from its capped logits.

    ``next_token_cross_entropy`` explains ``num_tokens`` and ``combine``, ``vocab_parallel_distillation`` its own
    options, and ``vocab_parallel_cross_entropy`` the rest.
    """
    head = prologue.logits_head("student", student, group, vocab_start, vocab_size)
    keywords = Keywords(
        divergence=divergence,
        beta=beta,
        ignore_index=MASKED,
        reduction=reduction,
        temperature=temperature,
        softcap=softcap,
        validate=validate,
        backend=backend,
    )
    batch = Batch(sp_group=sp_group, dp_group=dp_group, num_tokens=num_tokens, combine=combine)
    check = functools.partial(_check_teacher, teacher_log_probs, teacher_ids, top_k)
    call = prologue.prepare(head, "mask", mask, keywords, batch=batch, check=check)
    target, options, shard = call.target, call.options, call.shard

    teacher = teacher_log_probs.detach()
    message, columns, extreme_ids, checksum = top_k_ops.top_k_message(
        head.rows.detach(), teacher, teacher_ids, target, top_k, options
    )
    results, top_k_dlogits = top_k_ops.top_k_results(
        groups.all_gather(message, head.groups), teacher, target, top_k, options
    )
    if shard is not None:  # an error after the all-reduce then names what is wrong with the teacher
        shard, options = shard._replace(of_teacher_ids=True), checksums.of_reported_ids(options, checksum)
    return _Divergence.apply(head.rows, extreme_ids, results, top_k_dlogits, columns, shard, options)


def _check_teacher(log_probs: Tensor, ids: Tensor, top_k: str, target: Tensor) -> Facts:
    check_float("teacher_log_probs", log_probs, target.device)
    check_ids("teacher_ids", ids, target.device)
    if ids.shape != log_probs.shape or ids.ndim == 0 or ids.shape[:-1] != target.shape or ids.shape[-1] == 0:
        raise ValueError(
            f"teacher_log_probs and teacher_ids must both have the student's tokens, {list(target.shape)}, and then an "
            f"axis of k, at least 1; got {list(log_probs.shape)} and {list(ids.shape)}"
        )
    if top_k not in KINDS:
        raise ValueError(f"top_k must be 'raw', 'renormalised' or 'tail', got {top_k!r}; k is the teacher's last axis")
    return {"the teacher's shape": list(ids.shape), "teacher_ids": ids, "teacher_log_probs": log_probs, "top_k": top_k}


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        ids: Tensor,
        results: Tensor,
        top_k_dlogits: Tensor,
        columns: Tensor,
        shard: StepShard | None,
        options: Options,
    ) -> Tensor:
        loss, factor = token_shards.reduce(results, ids, shard, at.working_dtype(student.dtype), options)
        ctx.save_for_backward(student, results, top_k_dlogits, columns, factor)
        ctx.options = options
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return top_k_ops.top_k_gradient(*saved, grad_loss, ctx.options), *[None] * 6
