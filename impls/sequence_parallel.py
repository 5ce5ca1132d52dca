"""Cross-entropy on logits whose first axis, the sequence, is split across ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import groups, headers, shard, token_shards, validation
from impls.kernels.interface import working_dtype
from impls.logits_autograd import token_losses
from impls.options import Options, check_integer, check_rows


def vocab_sequence_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    sp_group: ProcessGroup | None,
    *,
    seq_start: int | None = None,
    seq_len: int | None = None,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The loss of the whole sequence on every rank, from this rank's steps of it.

    One all-reduce forward, of a number per token or of two in all. Backward has no collective: it takes
    this rank's slice of the upstream gradient, which must be the same on every rank.

    Args:
        vocab_parallel_logits: ``[steps, B, V]`` with the whole vocabulary; ``B`` may be any number of axes.
        target: ``[steps, B]``, this rank's class ids.
        sp_group: the ranks that share the sequence; None is the default group.
        seq_start, seq_len: this rank's first step and the whole length ``S``. Both are needed, on every
            rank, if the shards differ in length; a shard may be empty.

    The other arguments and the errors are those of ``vocab_parallel_cross_entropy``.

    Returns:
        ``[S, B]``, or the mean or sum over the tokens of all ranks.
    """
    logits, ranks = vocab_parallel_logits, groups.explicit(groups.or_default(sp_group))
    options = Options(
        label_smoothing, class_weight, ignore_index, reduction, vocab_size, temperature, softcap, z_loss, backend
    )

    def check() -> dict[str, object]:
        check_rows("logits", logits, target)
        if target.ndim == 0:
            raise ValueError(f"logits must have a sequence axis first and the classes last, got {list(logits.shape)}")
        check_integer("seq_start", seq_start)
        check_integer("seq_len", seq_len, least=0)
        if (seq_start is None) != (seq_len is None):
            raise ValueError("seq_start and seq_len go together: pass both, or neither if the shards are even")
        options.check(logits, logits.shape[-1])
        shape = [len(logits) if seq_len is None else "any", *logits.shape[1:]]
        shared = "one for each token" if isinstance(temperature, Tensor) and temperature.ndim else temperature
        return {"the logits' shape": shape, "seq_len": seq_len, "temperature": shared}

    target = validation.agree(check, options, ranks if validate else (), logits, target)
    size, steps, width = groups.position(ranks)[1], len(logits), logits.shape[-1]
    start = groups.shard_start(ranks, steps, seq_start)
    length = size * steps if seq_len is None else seq_len

    # A bad id is only NaN for now: this rank alone knows of it, and the others expect it in the collective.
    mine = shard.describe(target, options, (), 0, width)
    losses = token_losses(logits, mine, loud=False, overwrite=inplace_backward)
    header = mine.header(start, steps)
    if reduction == "none":
        result, all_headers = token_shards.add_across(_embed(losses, start, length), header, ranks)
    else:
        result, all_headers = token_shards.reduce_across(losses, mine, header, ranks)
    classes = headers.judge(all_headers, "seq", length, vocab_size or width, None, validate or logits.is_cpu)
    return (result * headers.spoiler(classes)).to(working_dtype(logits.dtype))


def _embed(losses: Tensor, start: int, length: int) -> Tensor:
    """Zeros ``[length, ...]`` with the losses at ``start``. A range that doesn't fit is cut, and reported later."""
    start = max(0, min(start, length))
    losses = losses[: length - start]
    before, after = (losses.new_zeros(steps, *losses.shape[1:]) for steps in (start, length - start - len(losses)))
    return torch.cat([before, losses, after])
