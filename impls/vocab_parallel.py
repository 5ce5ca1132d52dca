"""Cross-entropy on logits whose last axis, the vocabulary, is split across ranks."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls import groups, shard, validation
from impls.kernels.interface import working_dtype
from impls.logits_autograd import token_losses
from impls.options import Options, check_integer, check_rows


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
    options = Options(
        label_smoothing, class_weight, ignore_index, reduction, vocab_size, temperature, softcap, z_loss, backend
    )

    def check() -> dict[str, object]:
        check_rows("logits", logits, target)
        check_integer("vocab_start", vocab_start)
        options.check(logits, None if ranks else logits.shape[-1])
        return {"the token shape": list(target.shape), "the logits' dtype": logits.dtype, "target": target}

    target = validation.agree(check, options, ranks if validate else (), logits, target)
    width = logits.shape[-1]
    start = groups.shard_start(ranks, width, vocab_start)
    mine = shard.describe(target, options, ranks, start, width)
    losses = token_losses(logits, mine, loud=validate or logits.is_cpu, overwrite=inplace_backward)
    return shard.reduce(losses, mine).to(working_dtype(logits.dtype))
