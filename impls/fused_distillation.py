"""Distillation fused with both models' linear heads, so that neither model's full logits ever exist."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import batches, dtensors, fused, prologue
from impls._core.arguments import Keywords, check_float
from impls._core.linear_autograd import check_linear
from impls._core.linear_schedule import Chunking
from impls._core.validation import Facts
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

    A mean or sum takes four matrix products: forward makes the gradients too, and with a group it has an all-gather
    for each chunk, or two for the JSD. Per-token losses and ``recompute=True`` take six products and one all-gather,
    or eight and two for the JSD, since backward makes the chunks again. Either way backward has one all-reduce, of the
    hidden gradient.

    Args:
        hidden, weight, bias: the student's, as in ``linear_cross_entropy``, DTensors included.
        teacher_hidden, teacher_weight, teacher_bias: the teacher's, with the same tokens and classes. Its hidden size
            and its dtype may differ from the student's. They get no gradient.

    The other arguments are those of ``vocab_parallel_distillation`` and ``linear_cross_entropy``. With ``sp_group``
    or ``dp_group``, the weight's gradient is that of this rank's tokens, and the trainer combines the ranks'.
    """
    chunking = Chunking(chunk_size, recompute, skip_ignored)
    head = prologue.linear_head(hidden, weight, bias, group, vocab_start, vocab_size, chunking)
    teacher = (
        dtensors.replicated(teacher_hidden),
        dtensors.weight_shard(
            "teacher_weight", teacher_weight, teacher_hidden, head.group, head.vocab_start, None
        ).local,
        dtensors.bias_shard(teacher_bias, teacher_weight),
    )
    ignore_index, mask = (None, None) if mask is None else (MASKED, dtensors.replicated(mask))
    keywords = Keywords(
        temperature, softcap, validate, backend, ignore_index, reduction, divergence=divergence, beta=beta
    )
    batch = batches.describe(sp_group, dp_group, num_tokens, combine)
    call = prologue.prepare(
        head, "mask", mask, keywords, lambda target: _check_teacher(*teacher, target, len(head.weight)), batch
    )
    return fused.divergence(head, teacher, call)


def _check_teacher(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: int) -> Facts:
    check_float("teacher_hidden", hidden, target.device)
    if hidden.ndim == 0 or hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"teacher_hidden must have the student's tokens, {list(target.shape)}, got {list(hidden.shape)}"
        )
    check_linear(hidden, weight, bias, target, None, "teacher_")
    if len(weight) != classes:
        raise ValueError(f"teacher_weight must have the student's {classes} classes on this rank, got {len(weight)}")
    return {}
