"""A language model's loss as a training step needs it: shifted across shards, and divided by a global count."""

import itertools
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks

from impls._core import dtensors, groups, shifting, validation
from impls._core.arguments import check_ids, check_integer, check_rows, checked
from impls._core.groups import Groups
from impls._core.linear_autograd import check_linear, takes_single_pass
from impls._core.linear_schedule import facts, schedule_for
from impls._core.logits_autograd import Loss, token_results
from impls._core.step_shards import StepShard
from impls.fused_linear import fused_loss
from impls.kernels.options import Options, class_ids

COMBINES = ("same", "sum", "mean")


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
    combine: str = "same",
    reduction: str = "mean",
    shift: bool = True,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of each step's logits against the next step's label, wherever that is held.

    The logits are never gathered, sliced or copied. Forward has an all-gather of a few labels over ``sp_group``, one of
    a few numbers per token over ``group``, and an all-reduce of two numbers if a count or the global loss is still
    needed. Backward has no collective, and nothing makes the host wait for a GPU.

    Args:
        logits: ``[B, steps, width]``, this rank's rows, steps and classes; or a DTensor that shards the classes.
        labels: ``[B, steps]``, this rank's, not shifted. ``B`` may be any number of axes. The last step of a row, or
            of a document, has no loss.
        group, sp_group, dp_group: the ranks that share the classes, the steps and the rows. None means not sharded.
            The ranks of ``sp_group`` hold the same rows, and equally many steps.
        order: "contiguous", or "zigzag": of 2P pieces, rank r holds r and 2P - 1 - r.
        cu_seqlens: the boundaries of packed documents along the whole row, from 0 to its length, the same for every
            row. In zigzag order each document is split on its own.
        num_tokens: the mean's divisor, in place of this call's count: that of all micro-batches and all ranks.
        combine: for a mean or sum. With "same", every rank returns the global loss, and with "sum" its own share of
            that; either way the gradient is its slice of the one-device gradient. With "mean", both are multiplied by
            the number of ranks in ``dp_group`` and ``sp_group``, for a trainer that averages them, as DDP and FSDP do.
        shift: False if ``labels`` are shifted already.

    The other arguments are those of ``vocab_parallel_cross_entropy``.

    Returns:
        A scalar, or with the reduction "none" the loss of each of this rank's steps. A mean over no tokens is NaN,
        with a gradient of 0.
    """
    logits, group, vocab_start, vocab_size = dtensors.of_logits("logits", logits, group, vocab_start, vocab_size)
    labels = dtensors.whole(labels)
    step = _Step(
        groups.explicit(group),
        groups.explicit(sp_group),
        groups.explicit(dp_group),
        order,
        cu_seqlens,
        num_tokens,
        combine,
        shift,
    )
    try:
        check_rows("logits", logits, labels, "labels")
        _check(step, labels, reduction, ignore_index)
        width = logits.shape[-1]
        options = checked(
            logits,
            None if step.tp else width,
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            vocab_start=groups.shard_start(step.tp, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, [*step.dp, *step.sp, *step.tp] if validate else (), logits)
        raise
    if validate:
        labels = _validated(step, labels, temperature, {}, options)
    target, shard, options = _prepared(step, labels, width, options)
    results = token_results(logits, None, target, step.tp, options.raises, options)
    return Loss.apply(logits, None, target, results, shard, inplace_backward, options)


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
    combine: str = "same",
    reduction: str = "mean",
    shift: bool = True,
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``next_token_cross_entropy`` of ``F.linear(hidden, weight, bias)``, which is never held whole.

    ``hidden`` is ``[B, steps, D]``. The weight's gradient is that of this rank's tokens: the trainer puts those of
    ``dp_group`` and ``sp_group`` together, as it does for any parameter. The other arguments are those of that
    function and of ``linear_cross_entropy``, DTensors included.
    """
    hidden, labels, bias = dtensors.whole(hidden), dtensors.whole(labels), dtensors.bias_like(bias, weight)
    group = groups.for_weight(group, weight)
    weight, group, vocab_start, vocab_size = dtensors.by_classes("weight", weight, 0, group, vocab_start, vocab_size)
    step = _Step(
        groups.explicit(group),
        groups.explicit(sp_group),
        groups.explicit(dp_group),
        order,
        cu_seqlens,
        num_tokens,
        combine,
        shift,
    )
    try:
        check_rows("hidden", hidden, labels, "labels")
        check_linear(hidden, weight, bias, labels, chunk_size)
        _check(step, labels, reduction, ignore_index)
        options = checked(
            hidden,
            None if step.tp else len(weight),
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            vocab_start=groups.shard_start(step.tp, len(weight), vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
            validate=validate,
            backend=backend,
        )
        of_the_head = (
            _facts_of_the_head(hidden, labels, chunk_size, recompute, skip_ignored, options) if validate else {}
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, [*step.dp, *step.sp, *step.tp] if validate else (), hidden)
        raise
    if validate:
        labels = _validated(step, labels, temperature, of_the_head, options)
    target, shard, options = _prepared(step, labels, len(weight), options)
    return fused_loss(hidden, weight, bias, target, step.tp, shard, chunk_size, recompute, skip_ignored, None, options)


class _Step(NamedTuple):
    tp: Groups
    sp: Groups
    dp: Groups
    order: str
    cu_seqlens: Tensor | None
    num_tokens: Tensor | int | None
    combine: str
    shift: bool

    @property
    def is_zigzag(self) -> bool:
        return self.order == "zigzag" and len(self.sp) > 0


def _check(step: _Step, labels: Tensor, reduction: str, ignore_index: int | None) -> None:
    if step.shift and ignore_index is None:
        raise TypeError("ignore_index must be an integer, got None: the shift gives it to each row's last step")
    if labels.ndim == 0:
        raise ValueError("labels must have an axis of steps, which comes last")
    if step.order not in shifting.ORDERS:
        raise ValueError(f"order must be 'contiguous' or 'zigzag', got {step.order!r}")
    if step.combine not in COMBINES:
        raise ValueError(f"combine must be 'same', 'sum' or 'mean', got {step.combine!r}")
    if step.cu_seqlens is not None:
        check_ids("cu_seqlens", step.cu_seqlens, labels.device, "steps")
        if step.cu_seqlens.ndim != 1 or len(step.cu_seqlens) < 2:
            raise ValueError(
                f"cu_seqlens must be 1-D, with 2 boundaries or more, got shape {list(step.cu_seqlens.shape)}"
            )
    if step.num_tokens is not None and reduction != "mean":
        raise ValueError(f"num_tokens is the divisor of a mean, but the reduction is {reduction!r}")
    if not isinstance(step.num_tokens, Tensor):
        check_integer("num_tokens", step.num_tokens, least=0)
    elif step.num_tokens.numel() != 1:
        raise ValueError(f"num_tokens must be one number, got shape {list(step.num_tokens.shape)}")

    named = {"group": step.tp, "sp_group": step.sp, "dp_group": step.dp}
    members = [(name, set(get_process_group_ranks(each[0]))) for name, each in named.items() if each]
    for (name, ranks), (other, others) in itertools.combinations(members, 2):
        if len(ranks & others) > 1:
            raise ValueError(
                f"{name} and {other} must be different mesh dimensions, but share ranks {sorted(ranks & others)}"
            )


def _facts_of_the_head(
    hidden: Tensor, labels: Tensor, chunk_size: int | None, recompute: bool, skip_ignored: bool | None, options: Options
) -> dict[str, Any]:
    """List what the ranks that share a fused head must agree on, beside their labels and temperature."""
    single_pass = takes_single_pass(hidden, recompute, options.class_weight is None and not options.z_loss, options)
    every = facts(hidden, labels, 1.0, schedule_for(labels, chunk_size, skip_ignored, single_pass, options))
    return {name: value for name, value in every.items() if name not in ("target", "temperature")}


def _validated(
    step: _Step, labels: Tensor, temperature: float | Tensor, of_the_head: dict[str, Any], options: Options
) -> Tensor:
    """Raise on every rank of all three groups if any of them was called amiss. Return the labels to go on with."""
    is_per_token = isinstance(temperature, Tensor) and temperature.ndim > 0
    everywhere: dict[str, Any] = {"temperature": "one for each token" if is_per_token else temperature}
    everywhere |= {"num_tokens": step.num_tokens, "combine": step.combine, "order": step.order, "shift": step.shift}
    in_a_row: dict[str, Any] = {"the labels' shape": list(labels.shape), "cu_seqlens": step.cu_seqlens}
    same_tokens = {"labels": labels, "each token's temperature": temperature if is_per_token else None} | of_the_head
    grid = [*step.dp, *step.sp, *step.tp]
    parts = [(everywhere, grid), (in_a_row, [*step.sp, *step.tp]), (same_tokens, step.tp)]

    def with_documents_checked(message: Tensor) -> Tensor:
        if not step.shift:
            return message
        ranks = groups.position(step.sp)[1]
        return shifting.with_any_refusal(message, step.cu_seqlens, labels.shape[-1], ranks, step.is_zigzag)

    return validation.agree_on_a_grid(parts, options, grid, labels, with_documents_checked)


def _prepared(step: _Step, labels: Tensor, width: int, options: Options) -> tuple[Tensor, StepShard | None, Options]:
    """Return the class that each step predicts, how the ranks' tokens add up, and the options until they have."""
    target, count = class_ids(labels), _as_tensor(step.num_tokens, labels)
    is_global = step.combine == "same"
    needs_other_ranks = options.reduction != "none" and (is_global or (options.reduction == "mean" and count is None))
    if step.shift:
        if step.is_zigzag and labels.shape[-1] % 2 and not options.raises:  # or else all ranks raise below
            raise ValueError(f"in zigzag order a rank holds two equal pieces, but has {labels.shape[-1]} steps")
        # The other ranks of dp_group would wait in the all-reduce for one that raised, so that carries the fault.
        raises = options.raises and not (step.dp and needs_other_ranks)
        target, in_these_rows = shifting.next_labels(
            target, step.cu_seqlens, step.sp, step.is_zigzag, options.ignore_index, raises
        )
        if needs_other_ranks and not is_global and not step.dp and step.sp and options.class_weight is None:
            count, needs_other_ranks = in_these_rows, False

    token_groups = [*step.dp, *step.sp]
    if options.reduction == "none" or (not token_groups and count is None):
        return target, None, options
    times = groups.position(token_groups)[1] if step.combine == "mean" else 1
    token_groups = token_groups if needs_other_ranks else []
    shard = StepShard(token_groups, step.tp, width, is_global, times, count, options.raises)
    return target, shard, options._replace(raises=False) if token_groups else options


def _as_tensor(count: Tensor | int | None, like: Tensor) -> Tensor | None:
    """A count on the host stays there: a GPU takes it as a kernel's argument, where a copy would be a sync."""
    if isinstance(count, Tensor):
        count = dtensors.whole(count).detach().reshape(())
        return count if count.device.type == "cpu" else count.to(like.device)
    return None if count is None else torch.full((), count, dtype=torch.float64, device=like.device)
