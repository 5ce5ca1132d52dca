"""Cross-entropy on logits whose last axis, the vocabulary, is split across ranks."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls import kernels
from impls._core import groups, validation
from impls._core.arguments import check_rows, checked
from impls._core.logits_autograd import Loss, one_call_loss, token_results
from impls.kernels.options import class_ids


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``F.cross_entropy`` of the whole logits, from this rank's columns of them.

    One all-gather of a few numbers per token forward, and no collective backward. Nothing of the
    logits' size is saved but the logits themselves.

    Args:
        logits: ``[..., width]``, fp16, bf16, fp32 or fp64, with any strides.
        target: ``[...]``, int32 or int64 global class ids, the same on every rank.
        label_smoothing: spread over all classes, as in PyTorch.
        group: the ranks that share the vocabulary, or None if the logits are whole. It may be left out
            only while no default group of several ranks exists.
        class_weight: ``[V]``, for the whole vocabulary.
        ignore_index: tokens with this target have no loss and no gradient, and the mean leaves them out.
        reduction: "none", "mean" or "sum".
        vocab_start: this rank's first class; needed only if the shards differ in width.
        vocab_size: the true number of classes, if the last columns are padding.
        temperature: divides the logits; a number, or a tensor shaped as ``target``.
        softcap: then applies ``softcap * tanh(x / softcap)``.
        z_loss: adds ``z_loss * logsumexp(x)^2`` for each kept token.
        inplace_backward: lets backward write the gradient over the logits.
        validate: also checks that token shapes, targets and options match across ranks, and raises on
            a GPU too. It costs one more collective and a host sync.
        backend: "triton", "native" or "torch". "auto" takes the first on CUDA and the second on a CPU, if there.

    Returns:
        The loss, with the same bits on every rank: fp64 for fp64 logits, and fp32 otherwise. If shards
        overlap or leave a gap, or a class id is out of range, every rank raises ``ValueError`` on a CPU
        and returns NaN on a GPU.
    """
    ranks = groups.explicit(group)
    try:
        check_rows("logits", logits, target)
        width = logits.shape[-1]
        options = checked(
            logits,
            None if ranks else width,
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            vocab_start=groups.shard_start(ranks, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), logits)
        raise
    if validate:
        facts = {"the token shape": list(target.shape), "the logits' dtype": logits.dtype}
        target = validation.agree(facts | {"target": target, "temperature": temperature}, options, ranks, target)

    target = class_ids(target)
    if not ranks and reduction != "none" and not inplace_backward and kernels.fit_one_call(logits, target, options):
        return one_call_loss(logits, target, options)
    results = token_results(logits, None, target, ranks, options.raises, options)
    return Loss.apply(logits, None, target, results, None, inplace_backward, options)
