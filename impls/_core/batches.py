"""A training step's batch, whose rows are split over ``dp_group`` and whose positions are split over ``sp_group``."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks

from impls._core import agreement, documents, dtensors, groups, sequences, shifting
from impls._core.arguments import Keywords, check_ids, check_integer
from impls._core.groups import Groups
from impls._core.step_shards import StepShard
from impls._core.validation import Facts
from impls.kernels import checksums
from impls.kernels.options import Options

COMBINES = ("same", "sum", "mean")
MEANS = ("tokens", "sequences")


class Divisor(NamedTuple):
    """Wraps a ``num_tokens`` that another library chose, which is allowed to be below the call's own token count."""

    value: Tensor | int


@dataclass(kw_only=True)
class Batch:
    """The keywords that say how the batch is split and counted. ``next_token_cross_entropy`` documents each."""

    sp_group: ProcessGroup | None
    dp_group: ProcessGroup | None
    num_tokens: Divisor | Tensor | int | None
    combine: str | None
    shift: bool = False
    order: str = "contiguous"
    cu_seqlens: Tensor | None = None
    ahead: int = 1
    mean_over: str = "tokens"

    def __post_init__(self) -> None:
        self.sp, self.dp = groups.resolve(self.sp_group), groups.resolve(self.dp_group)  # empty for None or one rank
        self.count = self.num_tokens.value if isinstance(self.num_tokens, Divisor) else self.num_tokens

    @property
    def is_zigzag(self) -> bool:
        return self.order == "zigzag" and len(self.sp) > 0

    @property
    def settings(self) -> Facts:
        """The keywords, other than tensors, that must be equal on all ranks, by name."""
        return {name: getattr(self, name) for name in ("combine", "order", "shift", "ahead", "mean_over")}

    def is_by_sequence(self, reduction: str) -> bool:
        return self.mean_over == "sequences" and reduction == "mean"


def check(batch: Batch, tp: Groups, labels: Tensor, keywords: Keywords, count_name: str = "num_tokens") -> None:
    """Raise if a batch keyword is invalid, or two of ``tp``, ``sp_group`` and ``dp_group`` share several ranks."""
    if batch.shift and keywords.ignore_index is None:
        raise TypeError("ignore_index must be an integer, got None: the shift needs it for each row's last position")
    if batch.ahead is None:
        raise TypeError("ahead must be an integer, got None: 1 predicts the next token")
    check_integer("ahead", batch.ahead, least=1)
    if batch.ahead != 1 and not batch.shift:
        raise ValueError(
            f"ahead={batch.ahead} needs labels that are not shifted yet: leave out shift=False and shift_labels"
        )
    if batch.mean_over not in MEANS:
        raise ValueError(f"mean_over must be 'tokens' or 'sequences', got {batch.mean_over!r}")
    if batch.is_by_sequence(keywords.reduction) and keywords.class_weight is not None:
        raise ValueError(
            "class_weight leaves a sequence's length undefined, so it cannot go with mean_over='sequences': "
            "take the losses with reduction='none', and pass them to reduce_tokens"
        )
    if batch.order not in shifting.ORDERS:
        raise ValueError(f"order must be 'contiguous' or 'zigzag', got {batch.order!r}")
    if batch.combine is None:
        if (batch.dp or batch.sp) and keywords.reduction != "none" and torch.is_grad_enabled():
            raise ValueError(
                f"with {'dp_group' if batch.dp else 'sp_group'}, pass combine=, since the gradient depends on your "
                "trainer: 'mean' if it averages the ranks' gradients, as DDP, FSDP and DeepSpeed do; 'sum' if it adds "
                "them up; or 'same' if it adds them up and every rank should return the global loss"
            )
    elif batch.combine not in COMBINES:
        raise ValueError(f"combine must be 'same', 'sum' or 'mean', got {batch.combine!r}")
    if batch.cu_seqlens is not None:
        check_ids("cu_seqlens", batch.cu_seqlens, labels.device, "positions")
        if batch.cu_seqlens.ndim != 1 or len(batch.cu_seqlens) < 2:
            raise ValueError(
                f"cu_seqlens must be 1-D, with 2 boundaries or more, got shape {list(batch.cu_seqlens.shape)}"
            )
    if batch.count is not None and keywords.reduction != "mean":
        raise ValueError(f"num_tokens is the divisor of a mean, but the reduction is {keywords.reduction!r}")
    if not isinstance(batch.count, Tensor):
        check_integer(count_name, batch.count, least=0)
    elif batch.count.numel() != 1:
        raise ValueError(f"{count_name} must be one number, got shape {list(batch.count.shape)}")

    named = {"group": tp, "sp_group": batch.sp, "dp_group": batch.dp}
    members = [(name, set(get_process_group_ranks(group[0]))) for name, group in named.items() if group]
    for (name, ranks), (other, others) in itertools.combinations(members, 2):
        if len(ranks & others) > 1:
            raise ValueError(
                f"{name} and {other} must be different mesh dimensions, but share ranks {sorted(ranks & others)}"
            )


def facts(batch: Batch, tp: Groups, name: str, target: Tensor) -> list[tuple[Facts, Groups]]:
    """List the values that ``validate=True`` compares, each with the groups over which it must match."""
    everywhere = {"num_tokens": batch.count} | batch.settings
    in_a_row = {"the labels' shape": list(target.shape), "cu_seqlens": batch.cu_seqlens} if name == "labels" else {}
    return [(everywhere, [*batch.dp, *batch.sp, *tp]), (in_a_row, [*batch.sp, *tp])]


def with_document_error(message: Tensor, batch: Batch, labels: Tensor) -> Tensor:
    """Return ``message``, the bytes that ``validate=True`` all-gathers, or an encoded error for bad ``cu_seqlens``."""
    if not batch.shift and (batch.mean_over != "sequences" or batch.cu_seqlens is None):
        return message
    ranks = groups.rank_and_size(batch.sp)[1]
    return documents.with_document_error(message, batch.cu_seqlens, labels.shape[-1], ranks, batch.is_zigzag)


def shift_and_count(
    batch: Batch, tp: Groups, labels: Tensor, width: int, options: Options
) -> tuple[Tensor, StepShard | None, Options]:
    """Shift the labels ``[..., S]`` if ``batch.shift``, and plan the mean or sum over the ranks' tokens.

    Returns the class that each position predicts, ``[..., S]``; the plan, or None if the reduction is a plain local
    one; and the options. If the plan has an all-reduce, ``raises`` is off in those options, so that no rank raises
    while the others wait for it.
    """
    target, count = labels, _as_tensor(batch.count, labels)
    row_count = None  # the tokens or sequences with a loss in this rank's rows, over all of sp_group, if that is known
    if count is not None and options.settings:
        options = agreement.with_constant(options, count, labels.device)
    is_global = batch.combine in ("same", None)  # None is accepted only where there is no gradient to combine
    needs_other_ranks = options.reduction != "none" and (is_global or (options.reduction == "mean" and count is None))
    # Other ranks would wait in a collective for one that raised now, so then the error is raised after it.
    sp_options = options._replace(raises=not tp and not (batch.dp and needs_other_ranks))
    if batch.shift:
        if batch.is_zigzag and labels.shape[-1] % 2 and not options.checks_on_host:  # or else all ranks raise below
            raise ValueError(
                f"in zigzag order a rank holds two equal pieces, but its length, {labels.shape[-1]}, is odd"
            )
        target, row_count = shifting.next_labels(
            target, batch.cu_seqlens, batch.sp, batch.is_zigzag, batch.ahead, sp_options
        )
    if batch.is_by_sequence(options.reduction):
        target, weights, row_count = sequences.weigh(target, batch.cu_seqlens, batch.sp, batch.is_zigzag, sp_options)
        on_losses = weights if options.token_weight is None else weights * options.token_weight
        options = checksums.including(options, weights)._replace(token_weight=on_losses, token_count=weights)
    if options.class_weight is not None:  # then the mean's divisor is no count
        row_count = None
    knows_the_count = row_count is not None and not batch.dp and batch.sp
    if needs_other_ranks and not is_global and knows_the_count:
        count, needs_other_ranks = row_count, False

    token_groups = [*batch.dp, *batch.sp]
    if options.reduction == "none" or (not token_groups and count is None):
        return target, None, options
    shard = StepShard(
        token_groups=token_groups if needs_other_ranks else [],
        class_groups=tp,
        width=width,
        is_global=is_global,
        multiplier=groups.rank_and_size(token_groups)[1] if batch.combine == "mean" else 1,
        num_tokens=count,
        checks_count=batch.count is not None and not isinstance(batch.num_tokens, Divisor),
        in_these_rows=row_count,
    )
    return target, shard, options._replace(raises=False) if shard.token_groups else options


def _as_tensor(count: Tensor | int | None, like: Tensor) -> Tensor | None:
    """Convert ``num_tokens`` to a 0-d tensor. A CPU tensor stays there, since a copy to a GPU would be a sync."""
    if isinstance(count, Tensor):
        count = dtensors.replicated(count).detach().reshape(())
        return count if count.device.type == "cpu" else count.to(like.device)
    return None if count is None else torch.full((), count, dtype=torch.float64, device=like.device)
