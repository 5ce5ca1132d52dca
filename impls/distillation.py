"""A divergence between a student's logits and a teacher's, both split by vocabulary across ranks."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, first_order, groups, prologue, token_shards
from impls._core.arguments import Keywords, check_float, constant
from impls._core.batches import Batch
from impls._core.groups import all_gather
from impls._core.step_shards import StepShard
from impls._core.validation import Facts
from impls.kernels import pairs
from impls.kernels.interface import working_dtype
from impls.kernels.options import MASKED, Options
from impls.kernels.pair_interface import JSD


def vocab_parallel_distillation(
    student: Tensor,
    teacher: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    num_tokens: Tensor | int | None = None,
    combine: str | None = None,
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
    """Compute the divergence between a student's and a teacher's softmax, from this rank's columns of their logits.

    One all-gather of five numbers per token forward, and for the JSD a second one of two. Backward has no
    collective. Nothing of the logits' size is saved but the two inputs, and the teacher gets no gradient.

    Args:
        student: ``[..., width]``, fp16, bf16, fp32 or fp64, with any strides; or a DTensor that shards the classes.
        teacher: logits or log-probabilities of the same shape, in any of those dtypes.
        sp_group, dp_group: the ranks that hold the batch's other positions and other rows. None means not sharded. A
            mean or sum then covers the tokens of all those ranks, for at most one all-reduce over each group. Nothing
            is shifted: the student, the teacher and the mask are this rank's own.
        num_tokens, combine: the mean's divisor, and how the trainer combines the ranks' gradients, as in
            ``next_token_cross_entropy``.
        divergence: "forward_kl" is KL(teacher, student); "reverse_kl", "jsd" or "soft_cross_entropy". A class adds 0 if
            the probability that weights it is 0.
        beta: the teacher's weight in the JSD's mixture.
        temperature: divides both logits. The loss is not multiplied by its square.
        softcap: then maps both models' logits to ``softcap * tanh(x / softcap)``. The teacher must then be logits.
        mask: ``[...]``, bool, the same on every rank of ``group``. A false token has no loss and is not counted.

    The other arguments, the result and the errors are those of ``vocab_parallel_cross_entropy``.
    """
    head = prologue.logits_head("student", student, group, vocab_start, vocab_size)
    teacher = dtensors.class_shard("teacher", teacher, head.group, head.vocab_start, None)[0]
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
    call = prologue.prepare(
        head, "mask", mask, keywords, batch=batch, check=lambda _: _check_teacher(teacher, head.rows)
    )
    target, options = call.target, call.options

    both = head.rows.detach(), teacher.detach()
    results = pairs.finish_pair(all_gather(pairs.summarize_pair(*both, target, options), head.groups), target, options)
    if options.divergence == JSD:
        messages = all_gather(pairs.mixture(*both, results, options), head.groups)
        results = pairs.with_mixture(results, messages, groups.rank_and_size(head.groups)[1])
    return _Divergence.apply(head.rows, constant(teacher), target, results, call.shard, options)


def _check_teacher(teacher: Tensor, student: Tensor) -> Facts:
    check_float("teacher", teacher, student.device)
    if teacher.shape != student.shape:
        raise ValueError(
            f"teacher must have the student's shape, {list(student.shape)}, and the same classes on each rank; "
            f"got {list(teacher.shape)}"
        )
    return {}


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        target: Tensor,
        results: Tensor,
        shard: StepShard | None,
        options: Options,
    ) -> Tensor:
        loss, factor = token_shards.reduce(results, target, shard, working_dtype(student.dtype), options)
        ctx.save_for_backward(student, teacher, results, factor)
        ctx.options = options
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, factor = saved
        grad_loss = grad_loss.flatten() if grad_loss.ndim > 1 else grad_loss
        return pairs.pair_gradient(*inputs, grad_loss, factor, ctx.options), *[None] * 5
