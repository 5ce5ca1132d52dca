"""A language model's training loss: labels are shifted across shards, and the mean is over all ranks' tokens."""

from types import EllipsisType
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, fused, prologue
from impls._core.arguments import Keywords
from impls._core.batches import Batch
from impls._core.logits_autograd import Loss, returned, token_results, with_predictions


def next_token_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    order: str = "contiguous",
    cu_seqlens: Tensor | None = None,
    num_tokens: Tensor | int | None = None,
    combine: str | None = None,
    reduction: str = "mean",
    shift: bool = True,
    ahead: int = 1,
    mean_over: str = "tokens",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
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
    """Compute the cross-entropy of each position's logits against the next position's label, even across ranks.

    The logits are never gathered, sliced or copied. Forward all-gathers a few labels over ``sp_group`` and a few
    numbers per token over ``group``, and all-reduces a few more if it needs a count or the global loss. Backward has no
    collective, and the host never waits for a GPU.

    Args:
        logits: ``[B, S, width]``, this rank's rows, positions and classes; or a DTensor that shards the classes.
        labels: ``[B, S]``, this rank's, not shifted. ``B`` may be any number of axes. The last position of a row, or
            of a document, has no loss.
        group, sp_group, dp_group: the ranks that share the classes, the positions and the rows. None means not sharded.
            The ranks of ``sp_group`` hold the same rows, and equally many positions.
        order: "contiguous", or "zigzag": rank r of P holds pieces r and 2P-1-r, out of 2P.
        cu_seqlens: the boundaries of packed documents along the whole row, from 0 to its length, the same for every
            row. In zigzag order each document is split on its own.
        num_tokens: the mean's divisor, in place of this call's count: the tokens, or with ``mean_over`` the
            sequences, of all micro-batches and all ranks. Less than this call's own count is an error.
        combine: how your trainer combines the gradients of the ranks of ``dp_group`` and ``sp_group``. A mean or sum
            over several needs it, except under ``no_grad``. If it adds them up, pass "same" for the global loss on
            every rank, or "sum" for each rank's share of it. If it averages them, as DDP and FSDP do, pass "mean",
            which multiplies that share, and so its gradient, by the number of those ranks.
        shift: False if ``labels`` are shifted already.
        ahead: how far ahead a position predicts, as the heads of multi-token prediction do: position s gets the label
            at ``s + ahead``, and the last ``ahead`` positions of a row or document have no loss. It may exceed ``S``.
        mean_over: for a mean. "tokens"; or "sequences" for each row's or packed document's own mean, and then the mean
            over those that have a token with a loss. That adds an all-reduce of their lengths over ``sp_group``.
        token_weight, temperature, return_predictions: these belong to the positions of the logits, and are never
            shifted. So ``token_weight[b, s]`` weighs the loss on ``labels[b, s + 1]``, which is the label that
            ``predictions[b, s]`` should equal.

    The other arguments are those of ``vocab_parallel_cross_entropy``.

    Returns:
        A scalar, or with the reduction "none" the loss of each of this rank's positions. A mean over no tokens is NaN,
        with a gradient of 0.
    """
    head = prologue.logits_head("logits", logits, group, vocab_start, vocab_size)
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
    batch = Batch(
        sp_group=sp_group,
        dp_group=dp_group,
        num_tokens=num_tokens,
        combine=combine,
        shift=shift,
        order=order,
        cu_seqlens=cu_seqlens,
        ahead=ahead,
        mean_over=mean_over,
    )
    call = prologue.prepare(head, "labels", dtensors.replicated(labels), keywords, batch=batch)
    results = token_results(head.rows, None, call.target, head.groups, call.options)
    loss = Loss.apply(head.rows, None, call.target, results, call.shard, inplace_backward, call.options)
    return returned(with_predictions([loss], results, call.options))


def linear_next_token_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    sp_group: ProcessGroup | None = None,
    dp_group: ProcessGroup | None = None,
    order: str = "contiguous",
    cu_seqlens: Tensor | None = None,
    num_tokens: Tensor | int | None = None,
    combine: str | None = None,
    reduction: str = "mean",
    shift: bool = True,
    ahead: int = 1,
    mean_over: str = "tokens",
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute ``next_token_cross_entropy`` of ``F.linear(hidden, weight, bias)``, fused with that head.

    ``hidden`` is ``[B, S, D]``. The weight's gradient covers this rank's tokens: the trainer combines it over
    ``dp_group`` and ``sp_group``, like any other. ``linear_cross_entropy`` explains the head,
    ``next_token_cross_entropy`` the labels and the batch, and ``vocab_parallel_cross_entropy`` the rest.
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
    batch = Batch(
        sp_group=sp_group,
        dp_group=dp_group,
        num_tokens=num_tokens,
        combine=combine,
        shift=shift,
        order=order,
        cu_seqlens=cu_seqlens,
        ahead=ahead,
        mean_over=mean_over,
    )
    call = prologue.prepare(head, "labels", dtensors.replicated(labels), keywords, batch=batch)
    return returned(fused.cross_entropy(head, call))
