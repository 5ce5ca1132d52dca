"""The weights of a mean over sequences: rows, or the documents packed into them, whose positions span several ranks.

A token weighs 1 / its sequence's length. The weights of a sequence then add up to 1, so the mean over sequences is the
weighted mean over tokens that the losses take anyway.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from impls._core import documents, groups
from impls._core.documents import ROW_FACTS
from impls._core.groups import Groups
from impls.kernels import torch_backend
from impls.kernels.library import Op
from impls.kernels.options import Options


def weigh(target: Tensor, cu_seqlens: Tensor | None, sp: Groups, zigzag: bool, options: Options) -> list[Tensor]:
    """Weigh the tokens of ``target[..., S]``, with one all-reduce of the sequences' lengths over ``sp``.

    Returns the target; each token's weight, fp64 ``[tokens]``; and how many of these rows' sequences have a token that
    is not ignored. Ranks that differ, or a bad ``cu_seqlens``, are treated as in ``documents.checked``.
    """
    rank, ranks = groups.rank_and_size(sp)
    lengths = own_lengths(target, cu_seqlens, rank, ranks, zigzag, options)
    for group in sp:
        dist.all_reduce(lengths, group=group)
    return token_weights(target, lengths, cu_seqlens, rank, ranks, zigzag, options)


@Op
def own_lengths(
    target: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, options: Options
) -> Tensor:
    """Return the buffer to all-reduce: this rank's ``documents.row_facts``, then its tokens in each sequence."""
    before = F.pad(torch_backend.kept_tokens(target, options).view(target.shape).cumsum(-1), (1, 0))
    counts = before.index_select(-1, _local_boundaries(target, cu_seqlens, rank, ranks, zigzag)).diff()
    message = target.new_zeros(_message_size(target, cu_seqlens, ranks))
    length = 0 if cu_seqlens is None else target.shape[-1]  # whole rows may be split in any way
    message[rank * ROW_FACTS :][:ROW_FACTS] = documents.row_facts(target, length, cu_seqlens, ranks, options)
    message[ranks * ROW_FACTS :][: counts.numel()] = counts.flatten()
    return message


@own_lengths.register_fake
def _(target: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, *others: object) -> Tensor:
    return target.new_empty(_message_size(target, cu_seqlens, ranks))


def _message_size(target: Tensor, cu_seqlens: Tensor | None, ranks: int) -> int:
    return documents.padded_size(ranks * ROW_FACTS + math.prod(target.shape[:-1]) * documents.count(cu_seqlens))


@Op
def token_weights(
    target: Tensor, summed: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, options: Options
) -> list[Tensor]:
    """Return the three tensors that ``weigh`` does, from the sum of all ranks' ``own_lengths``."""
    shape, facts = (*target.shape[:-1], documents.count(cu_seqlens)), summed[: ranks * ROW_FACTS].view(ranks, ROW_FACTS)
    lengths = summed[ranks * ROW_FACTS :][: math.prod(shape)].view(shape)
    starts = _local_boundaries(target, cu_seqlens, rank, ranks, zigzag)
    own = documents.containing(torch.arange(target.shape[-1], device=target.device), starts)
    weights = lengths.index_select(-1, own).clamp(min=1).double().reciprocal().flatten()
    target = documents.checked(target, facts, cu_seqlens, zigzag and cu_seqlens is not None, options)
    return [target.clone(memory_format=torch.contiguous_format), weights, lengths.count_nonzero()]


@token_weights.register_fake
def _(target: Tensor, *others: object) -> list[Tensor]:
    return [target.new_empty(target.shape), target.new_empty(target.numel(), dtype=torch.float64), target.new_empty(())]


def _local_boundaries(target: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool) -> Tensor:
    """Return where each document starts among this rank's positions, and where the last one ends."""
    length = target.shape[-1]
    whole = documents.boundaries(cu_seqlens, ranks * length, target.device)
    return (whole // ranks if zigzag else whole - rank * length).clamp(0, length)
