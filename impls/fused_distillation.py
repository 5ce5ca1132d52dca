"""Distillation fused with both models' linear heads, so that neither model's full logits ever exist."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, fused, prologue
from impls._core.arguments import Keywords, LinearInputs
from impls._core.batches import Batch
from impls.kernels.options import MASKED


def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    num_tokens: Tensor | int | None = None,
    combine: str | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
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
    """Compute ``vocab_parallel_distillation`` of two linear heads' logits, ``chunk_size`` tokens at a time.

    A mean or sum takes four matrix products, and an all-gather for each chunk, or two for the JSD. Per-token losses and
    ``recompute=True`` take six products and one all-gather, or eight and two for the JSD. Either way backward
    all-reduces the hidden gradient.

    Args:
        hidden, weight, bias, group, recompute, skip_ignored: the student's head, as in ``linear_cross_entropy``.
        chunk_size: by default 512 on a CPU, and elsewhere a quarter of the tokens, from 512 to 4096. With an
            all-gather for each chunk, it must match on all ranks.
        teacher_hidden, teacher_weight, teacher_bias: the teacher's, with the same tokens and classes. Its hidden size
            and its dtype may differ from the student's. They get no gradient.

    ``next_token_cross_entropy`` explains ``num_tokens`` and ``combine``, ``vocab_parallel_distillation`` its own
    options, and ``vocab_parallel_cross_entropy`` the rest. The weight's gradient covers this rank's tokens alone.
    """
    head = prologue.linear_head(hidden, weight, bias, group=group, start=vocab_start, total=vocab_size)
    head.teacher = LinearInputs(
        dtensors.replicated(teacher_hidden),
        dtensors.weight_shard("teacher_weight", teacher_weight, teacher_hidden, head.group, head.vocab_start, None)[0],
        dtensors.bias_shard(teacher_bias, teacher_weight),
    )
    ignore_index, mask = (None, None) if mask is None else (MASKED, dtensors.replicated(mask))
    keywords = Keywords(
        chunk_size=chunk_size,
        recompute=recompute,
        skip_ignored=skip_ignored,
        divergence=divergence,
        beta=beta,
        ignore_index=ignore_index,
        reduction=reduction,
        temperature=temperature,
        softcap=softcap,
        validate=validate,
        backend=backend,
    )
    batch = Batch(sp_group=sp_group, dp_group=dp_group, num_tokens=num_tokens, combine=combine)
    return fused.divergence(head, prologue.prepare(head, "mask", mask, keywords, batch=batch))
