"""Cross-entropy fused with the linear head, in about half the memory of the unfused loss, or less."""

from types import EllipsisType
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, fused, prologue
from impls._core.arguments import Keywords
from impls._core.logits_autograd import returned


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute ``F.cross_entropy(F.linear(hidden, weight, bias), target)``, a part of the logits at a time.

    It takes three matrix products and one all-gather, and keeps the logits until backward in as many bits as the input
    has: half of the unfused logits and gradient. From 4 GiB on, or where 16 bits would be too coarse, it
    keeps none, and takes a fourth product. Where that holds less, a mean or sum makes its gradients in forward instead,
    with three products, and an all-gather for each chunk of tokens. Backward all-reduces the hidden gradient. A frozen
    input's products are skipped, and an ignored token's hidden state may be NaN.

    Args:
        hidden: ``[..., D]``, the same on every rank; or a DTensor, which is gathered if it is sharded by sequence.
        weight: ``[width, D]``, this rank's classes. Under autocast its dtype may differ from ``hidden``'s. A DTensor
            as ``ColwiseParallel`` makes it, evenly sharded or not, needs no ``group`` or ``vocab_start``.
        group: the ranks that share the vocabulary, or None if the weight is whole. In a job of several ranks it
            may be left out only if the weight is a DTensor.
        bias: ``[width]``.
        chunk_size: never hold more logits than this many tokens have. A mean or sum then takes such chunks, which
            must match on all ranks, and per-token losses take a fourth product.
        recompute: hold no logits and no gradient between forward and backward, for a fourth product. It must match on
            all ranks.
        skip_ignored: leave ignored tokens out of the products. That takes a host sync, so by default only a CPU does
            it, and compiled code or a CUDA graph never does. It must match on all ranks.

    The other arguments, the result and the errors are those of ``vocab_parallel_cross_entropy``.
    """
    head = prologue.linear_head(hidden, weight, bias, group=group, start=vocab_start, total=vocab_size)
    keywords = Keywords(
        chunk_size=chunk_size,
        recompute=recompute,
        skip_ignored=skip_ignored,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        token_weight=token_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        with_predictions=return_predictions,
        validate=validate,
        backend=backend,
    )
    return returned(fused.cross_entropy(head, prologue.prepare(head, "target", dtensors.replicated(target), keywords)))
