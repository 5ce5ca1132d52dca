"""The mean or sum of a training step, whose tokens are spread over the ranks of ``dp_group`` and ``sp_group``."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core.groups import Groups, all_gather, rank_and_size
from impls.kernels import headers, torch_internals
from impls.kernels.interface import HEADER, LOSS, WEIGHT
from impls.kernels.library import Op
from impls.kernels.options import Options

# How ``headers.check`` words a bad id in a teacher's top k.
_TEACHER_IDS = "teacher_ids", "padding with a log-prob of -inf (a repeated id, or a log-prob above 0, shows as -1 too)"


class StepShard(NamedTuple):
    """The plan for reducing this rank's token losses together with the other ranks'.

    If it has ``token_groups``, no rank may raise before their all-reduce, or the others would wait in it forever.
    """

    token_groups: Groups  # the groups to all-reduce over; empty if no other rank's sum is needed
    class_groups: Groups
    width: int  # the number of classes on this rank
    is_global: bool  # whether it returns the loss of all ranks' tokens, or of its own
    multiplier: int  # a factor on the loss, and so on its gradient
    num_tokens: Tensor | None
    raises: bool  # whether bad input raises after the all-reduce, or leaves the loss NaN
    of_teacher_ids: bool = False  # whether the class ids are a teacher's top k, and not a target


def combine(
    results: Tensor, target: Tensor, shard: StepShard, dtype: torch.dtype, options: Options
) -> tuple[Tensor, Tensor]:
    """Take the mean or sum of the token losses, all-reducing over the ranks in ``shard.token_groups``.

    Each row of ``results[..., n]`` starts with a token's loss and its weight in a mean. Returns the scalar loss, and
    the factor by which backward must multiply ``grad_loss``.
    """
    all_ranks = results
    if shard.token_groups:
        groups, counts = shard.token_groups, True
        grid, world = [*groups, *shard.class_groups], dist.group.WORLD
        if len(groups) > 1 and world is not None and rank_and_size(grid)[1] == dist.get_world_size():
            groups, counts = [world], rank_and_size(shard.class_groups)[0] == 0  # one collective in place of two
        all_ranks = rank_sums(results, *rank_and_size(groups), counts)
        for group in groups:
            dist.all_reduce(all_ranks, group=group)
        if shard.raises:
            names = " ".join([group.group_name for group in grid])
            class_ranks = rank_and_size(shard.class_groups)[1]
            all_ranks = raise_on_bad_input(
                all_ranks, target, names, class_ranks, shard.width, shard.of_teacher_ids, options
            )
    summed = all_ranks if shard.is_global else results
    return step_total(summed, all_ranks, shard.num_tokens, shard.multiplier, dtype, options)


@Op
def rank_sums(results: Tensor, rank: int, ranks: int, counts: bool) -> Tensor:
    """Build ``[ranks, 2]``, with this rank's summed loss and weight in its own row and zeros in the others.

    An all-reduce of it only adds zeros, so it rounds nothing. If ``counts`` is false, this rank's row is zero too.
    """
    slots = results.new_zeros(ranks, WEIGHT + 1)
    if counts:
        torch.sum(results.view(-1, results.shape[-1])[:, : WEIGHT + 1], 0, out=slots[rank])
    return slots


@rank_sums.register_fake
def _(results: Tensor, rank: int, ranks: int, counts: bool) -> Tensor:
    return results.new_empty(ranks, WEIGHT + 1)


@Op
def raise_on_bad_input(
    slots: Tensor,
    target: Tensor,
    group_names: str,
    class_ranks: int,
    width: int,
    of_teacher_ids: bool,
    options: Options,
) -> Tensor:
    """Return a copy of the all-reduced sums ``[ranks, 2]``, or raise on every rank if bad input made one NaN.

    Only when a sum is NaN, which all ranks see, do they all-gather their class ranges and extreme ids to find the
    cause.
    """
    if slots[:, LOSS].isnan().any():
        header = slots.new_empty(HEADER)
        kernels.write_header(target, options.vocab_start, width, options, header)
        gathered = all_gather(header, [torch_internals.group_named(name) for name in group_names.split()])
        for index, sharing in enumerate(gathered.view(-1, class_ranks, HEADER).tolist()):
            try:
                headers.check(sharing, None, options, *(_TEACHER_IDS if of_teacher_ids else ()))
            except ValueError as error:
                raise ValueError(f"among the tokens of shard {index} of dp x sp: {error}") from None
    return slots.clone()


@raise_on_bad_input.register_fake
def _(slots: Tensor, *others: object) -> Tensor:
    return torch.empty_like(slots)


@Op
def step_total(
    summed: Tensor, counted: Tensor, num_tokens: Tensor | None, multiplier: int, dtype: torch.dtype, options: Options
) -> tuple[Tensor, Tensor]:
    """Add up the losses in ``summed``, and divide a mean by ``num_tokens`` or else by the weights in ``counted``.

    Both are ``[..., n]``, and each row starts with a loss and its weight. Returns the loss times ``multiplier``, and
    the fp64 factor that the sum was multiplied by. A mean over no tokens is NaN, with a factor of 0.
    """
    total, factor = kernels.total(summed, None, torch.float64, options._replace(reduction="sum"))
    if num_tokens is not None:
        factor = factor / num_tokens
        factor = factor.where((factor > 0) & factor.isfinite(), 0)
    elif options.reduction == "mean":
        _, factor = kernels.total(counted, None, torch.float64, options)
    factor = factor * multiplier
    return (total * factor).where(factor != 0, math.nan).to(dtype), factor


@step_total.register_fake
def _(
    summed: Tensor, counted: Tensor, num_tokens: Tensor | None, multiplier: int, dtype: torch.dtype, options: Options
) -> tuple[Tensor, Tensor]:
    return summed.new_empty((), dtype=dtype), summed.new_empty(())
