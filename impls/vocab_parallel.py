"""Cross-entropy on logits whose last axis, the vocabulary, is split across ranks."""

from types import EllipsisType
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import groups, one_call, prologue
from impls._core.arguments import Keywords
from impls._core.logits_autograd import Loss, returned, token_results, with_predictions


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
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
    inplace_backward: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute ``F.cross_entropy`` over the whole vocabulary, from this rank's columns of the logits.

    One all-gather of a few numbers per token forward, and no collective backward. Nothing of the
    logits' size is saved but the logits themselves.

    Args:
        logits: ``[..., width]``, fp16, bf16, fp32 or fp64, with any strides.
        target: ``[...]``, int32 or int64 global class ids, the same on every rank.
        label_smoothing: spread over all classes, as in PyTorch.
        group: the ranks that share the vocabulary, or None if the logits are whole. It may be left out
            only while no default group of several ranks exists.
        class_weight: ``[V]``, for the whole vocabulary.
        token_weight: shaped as ``target``, a factor on each token's loss, which gets no gradient. A mean has the same
            divisor as without it: a token of weight 0 still counts.
        ignore_index: tokens with this target have no loss and no gradient, and the mean leaves them out.
        reduction: "none", "mean" or "sum".
        vocab_start: this rank's first class; needed only if the shards differ in width.
        vocab_size: the true number of classes, if the last columns are padding.
        temperature: divides the logits; a number, or a tensor shaped as ``target``.
        softcap: then applies ``softcap * tanh(x / softcap)``.
        z_loss: adds ``z_loss * logsumexp(x)^2`` to each token's loss.
        return_predictions: return ``(loss, predictions)``. Those are int64 and shaped as ``target``: the global id of
            each token's largest logit, the lowest of any that tie, or -1 for an ignored token. No collective is added.
        inplace_backward: lets backward write the gradient over the logits.
        validate: names the argument that differs between ranks, compares their shapes, and raises on a GPU too. It
            costs one more collective and a host sync.
        backend: "triton", "native" (C) or "torch". "auto" takes Triton on CUDA and C on a CPU, if available.

    Returns:
        The loss, with the same bits on every rank: fp64 for fp64 logits, and fp32 otherwise. If shards overlap
        or leave a gap, a class id is out of range, or the ranks differ in a target or an option, every rank raises
        ``ValueError`` on a CPU. On a GPU it is a device assert, as in ``F.cross_entropy``.
    """
    head = prologue.Head(
        name="logits", rows=logits, groups=groups.resolve(group), vocab_start=vocab_start, vocab_size=vocab_size
    )
    keywords = Keywords(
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
    call = prologue.prepare(head, "target", target, keywords, check=lambda _: {"the logits' dtype": logits.dtype})
    target, options = call.target, call.options
    if not head.groups and not inplace_backward and one_call.fits(logits, target, options):
        return one_call.loss(logits, target, options)
    results = token_results(logits, None, target, head.groups, options)
    loss = Loss.apply(logits, None, target, results, None, inplace_backward, options)
    return returned(with_predictions([loss], results, options))
