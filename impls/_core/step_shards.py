"""The mean or sum of a training step, whose tokens are spread over the ranks of ``dp_group`` and ``sp_group``.

Each rank fills one row of the tensor that is all-reduced, its *slot*: its summed loss, its summed weight in the mean,
and a *header* that describes its arguments for the other ranks to check.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core.groups import Groups, all_gather, rank_and_size
from impls._core.slots import SLOT, SUMS, write_sums
from impls.kernels import headers, torch_internals
from impls.kernels.interface import HEADER, INVALID, SETTINGS, TOKENS, WEIGHT
from impls.kernels.library import Op, shape_preserving_op
from impls.kernels.options import Options, for_tokens

_ROUNDING = 1e-5  # by which ``num_tokens`` may fall short, if it is a sum of weights in fp32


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
    checks_count: bool  # whether ``num_tokens`` must cover this call's own count
    in_these_rows: Tensor | None  # the tokens or sequences of this rank's rows, on all ranks, if that is known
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
        all_ranks = rank_sums(results, *rank_and_size(groups), counts, options)
        for group in groups:
            dist.all_reduce(all_ranks, group=group)
        names, class_ranks = " ".join([group.group_name for group in grid]), rank_and_size(shard.class_groups)[1]
        all_ranks = checked_sums(all_ranks, target, names, class_ranks, shard.width, shard.of_teacher_ids, options)
    summed, num_tokens = all_ranks if shard.is_global else results, shard.num_tokens
    if num_tokens is not None and shard.checks_count:
        num_tokens = checked_count(num_tokens, results, all_ranks, shard.in_these_rows, options)
    return step_total(summed, all_ranks, num_tokens, shard.multiplier, dtype, options)


@Op
def rank_sums(results: Tensor, rank: int, ranks: int, counts: bool, options: Options) -> Tensor:
    """Build the ranks' slots, ``[ranks, SLOT]``, with this rank's filled in. Its header has only the checksums."""
    slots = results.new_zeros(ranks, SLOT)
    write_sums(results, counts, slots[rank])
    kernels.write_header(
        results.new_empty(0, dtype=torch.int64), 0, 0, for_tokens(options, slice(0)), slots[rank, SUMS:]
    )
    return slots


@rank_sums.register_fake
def _(results: Tensor, rank: int, ranks: int, *others: object) -> Tensor:
    return results.new_empty(ranks, SLOT)


@shape_preserving_op
def checked_sums(
    slots: Tensor,
    target: Tensor,
    group_names: str,
    class_ranks: int,
    width: int,
    of_teacher_ids: bool,
    options: Options,
) -> Tensor:
    """Return a copy of the all-reduced ``slots``. It is an error on every rank if one had bad input, or other options.

    Only after bad input, which all ranks see, do they all-gather their whole headers to name the cause.
    """
    is_invalid, compared = slots[:, WEIGHT] == INVALID, slots[:, SUMS + SETTINGS : SUMS + TOKENS]
    if not options.checks_on_host:
        headers.assert_on_device(~is_invalid.any() & (compared == compared[0]).all())
        return slots.clone()
    if is_invalid.any():
        header = slots.new_empty(HEADER)
        kernels.write_header(target, options.vocab_start, width, options, header)
        gathered = all_gather(header, [torch_internals.group_named(name) for name in group_names.split()])
        for index, sharing in enumerate(gathered.view(-1, class_ranks, HEADER).tolist()):
            try:
                headers.check(sharing, None, options, headers.TEACHER_IDS if of_teacher_ids else headers.TARGET)
            except ValueError as error:
                raise ValueError(f"among the tokens of shard {index} of dp x sp: {error}") from None
        # These two faults show in no header. Only a top k has the first, and only a fused loss the second.
        raise ValueError(headers.NO_TAIL if of_teacher_ids else headers.OTHER_HIDDEN_STATES)
    settings, constants = compared.T.tolist()
    headers.check_settings(settings, constants, options)
    return slots.clone()


@Op
def step_total(
    summed: Tensor,
    counted: Tensor,
    num_tokens: Tensor | None,
    multiplier: int,
    dtype: torch.dtype,
    options: Options,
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
    summed: Tensor, counted: Tensor, num_tokens: Tensor | None, multiplier: int, dtype: torch.dtype, *others: object
) -> tuple[Tensor, Tensor]:
    return summed.new_empty((), dtype=dtype), summed.new_empty(())


@shape_preserving_op
def checked_count(
    num_tokens: Tensor, results: Tensor, counted: Tensor, in_these_rows: Tensor | None, options: Options
) -> Tensor:
    """Return a copy of ``num_tokens``, or raise if it is less than the count of this call alone.

    ``results`` has a row for each of this rank's tokens. ``counted`` is the same tensor, or all ranks' slots.
    """
    # With class weights the divisor may be the tokens' number or their summed weight, so the bound is above neither.
    weights = counted[..., WEIGHT] if options.class_weight is None else results[..., WEIGHT].clamp(max=1)
    least = weights.sum()
    if in_these_rows is not None:
        least = least.maximum(in_these_rows)
    is_enough = ~(least * (1 - _ROUNDING) > num_tokens)
    message = "num_tokens (or count) must cover all micro-batches and all ranks, but is less than this call alone has"
    if not options.checks_on_host:
        headers.assert_on_device(is_enough, message)
    elif not is_enough:
        raise ValueError(f"{message}: it is {num_tokens.item():g}, and this call has at least {least.item():g}")
    return num_tokens.clone()
