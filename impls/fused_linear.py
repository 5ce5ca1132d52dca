"""Cross-entropy fused with the linear head, so that the full logits never exist."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, fused, prologue
from impls._core.arguments import Keywords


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
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute ``F.cross_entropy(F.linear(hidden, weight, bias), target)``, ``chunk_size`` tokens at a time.

    A mean or sum takes three matrix products, and an all-gather for each chunk: forward makes the gradients too.
    Per-token losses take four, and one all-gather: backward recomputes the logits. Either way backward all-reduces the
    hidden gradient. A frozen input's products are skipped, and an ignored token's hidden state may be NaN.

    Args:
        hidden: ``[..., D]``, the same on every rank; or a DTensor, which is gathered if it is sharded by sequence.
        weight: ``[width, D]``, this rank's classes. Under autocast its dtype may differ from ``hidden``'s. A DTensor
            as ``ColwiseParallel`` makes it, evenly sharded or not, needs no ``group`` or ``vocab_start``.
        group: the ranks that share the vocabulary, or None if the weight is whole. In a job of several ranks it
            may be left out only if the weight is a DTensor.
        bias: ``[width]``.
        chunk_size: by default 512 on a CPU, and elsewhere a quarter of the tokens, from 512 to 4096. With an
            all-gather for each chunk, it must match on all ranks.
        recompute: take four products and one all-gather for a mean or sum too, and hold no gradient between
            forward and backward. It must match on all ranks.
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
        ignore_index=ignore_index,
        reduction=reduction,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        validate=validate,
        backend=backend,
    )
    return fused.cross_entropy(head, prologue.prepare(head, "target", dtensors.replicated(target), keywords))
