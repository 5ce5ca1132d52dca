"""Cross-entropy on logits whose first axis, the sequence, is split across ranks."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import groups, prologue, token_shards
from impls._core.arguments import Keywords, check_integer
from impls._core.logits_autograd import Loss, returned, token_results, with_predictions
from impls._core.token_shards import TokenShard
from impls._core.validation import Facts


def vocab_sequence_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    sp_group: ProcessGroup | None,
    *,
    seq_start: int | None = None,
    seq_len: int | None = None,
    combine: str = "same",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
    inplace_backward: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute the cross-entropy of a whole sequence on every rank, from each rank's positions of it.

    One all-reduce forward, of a number per token or of a few per rank. Backward has no collective: it takes
    this rank's slice of the upstream gradient, which must be the same on every rank.

    Args:
        vocab_parallel_logits: ``[local_length, B, V]`` with the whole vocabulary; ``B`` may be any number of axes.
        target: ``[local_length, B]``, this rank's class ids.
        sp_group: the ranks that share the sequence; None is the default group, as in DeepSpeed.
        seq_start, seq_len: this rank's first position and the whole length ``S``. Both are needed, on every
            rank, if the shards differ in length; a shard may be empty.
        combine: "same" gives each rank its slice of the one-device gradient. "mean" multiplies that by the number of
            ranks that share the sequence, for a trainer that averages gradients over them, as DDP and FSDP do.
            The value is the same either way.

    The other arguments and the errors are those of ``vocab_parallel_cross_entropy``.

    Returns:
        ``[S, B]``, or the mean or sum over the tokens of all ranks. Any predictions are of this rank's positions.
    """
    logits, ranks = vocab_parallel_logits, groups.resolve(dist.group.WORLD if sp_group is None else sp_group)

    def check_sequence(target: Tensor) -> Facts:
        token_shards.check_combine(combine)
        if target.ndim == 0:
            raise ValueError(f"logits must have a sequence axis first and the classes last, got {list(logits.shape)}")
        check_integer("seq_start", seq_start)
        check_integer("seq_len", seq_len, least=0)
        if (seq_start is None) != (seq_len is None):
            raise ValueError("seq_start and seq_len go together: pass both, or neither if the shards are even")
        shape = [logits.shape[0] if seq_len is None else "any", *logits.shape[1:]]
        return {"the logits' shape": shape, "seq_len": seq_len, "combine": combine}

    head = prologue.Head(name="logits", rows=logits, vocab_size=vocab_size)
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
    call = prologue.prepare(head, "target", target, keywords, check=check_sequence, peers=ranks)
    target, options = call.target, call.options

    # A bad class id must not raise yet: only this rank knows of it, and the others would wait in the all-reduce.
    results = token_results(logits, None, target, (), options._replace(raises=False))
    local_length, size = logits.shape[0], groups.rank_and_size(ranks)[1]
    start = groups.shard_start(ranks, local_length, seq_start, "seq_start")
    shard = TokenShard(ranks, start, local_length, size * local_length if seq_len is None else int(seq_len))
    loss = Loss.apply(logits, None, target, results, shard, inplace_backward, options)
    return returned(with_predictions([token_shards.for_trainer(loss, combine, size)], results, options))
