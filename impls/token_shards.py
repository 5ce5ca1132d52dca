"""Putting together losses whose tokens are spread over ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from impls import headers
from impls.groups import Groups, position
from impls.shard import ClassShard


def reduce_across(
    losses: Tensor, shard: ClassShard, header: Tensor, groups: Groups, counts: bool = True
) -> tuple[Tensor, Tensor]:
    """The mean or sum over all ranks' tokens, and all their headers. See ``add_across``."""
    # The count travels with the sum: a mean of the ranks' means is wrong when they keep different numbers.
    totals, all_headers = add_across(torch.stack([losses.sum(), shard.token_weights().sum()]), header, groups, counts)
    return totals[0] / totals[1].detach() if shard.options.reduction == "mean" else totals[0], all_headers


def add_across(values: Tensor, header: Tensor, groups: Groups, counts: bool = True) -> tuple[Tensor, Tensor]:
    """The sum of ``values`` over the ranks, and all their headers, from one all-reduce for each group.

    A rank for which ``counts`` is false holds a copy of another's values, and adds nothing. Every rank
    back-propagates the same upstream gradient, so backward hands it through with no collective.
    """
    rank, size = position(groups)
    count = values.numel()
    payload = values.new_zeros(count + size * headers.LENGTH)
    if counts:
        payload[:count] = values.detach().flatten()
    payload[count + rank * headers.LENGTH :][: headers.LENGTH] = header
    for group in groups:
        dist.all_reduce(payload, group=group)
    return _Replace.apply(values, payload[:count].view(values.shape)), payload[count:].view(size, -1)


class _Replace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, summed: Tensor) -> Tensor:
        return summed.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
