"""Each step's next label, where the steps are split across ranks and documents are packed."""

import itertools

import torch
from torch import Tensor

from impls.library import Op

ORDERS = ("contiguous", "zigzag")


@Op
def next_labels(
    gathered: Tensor, cu_seqlens: Tensor | None, rank: int, zigzag: bool, ignore_index: int, raises: bool
) -> tuple[Tensor, Tensor]:
    """From all ranks' labels, ``[ranks, ..., steps]``: those that this rank's steps predict, and how many all have.

    If ``cu_seqlens`` does not fit and this may not raise, every label is out of range, so that the loss is NaN.
    """
    ranks, steps = len(gathered), gathered.shape[-1]
    length, pieces = ranks * steps, 2 * ranks if zigzag else 1
    place = torch.arange(length, device=gathered.device)
    bounds = torch.arange(2, device=gathered.device) * length if cu_seqlens is None else cu_seqlens.long().contiguous()
    if raises:
        _check(bounds.tolist(), length, pieces)

    held = _zigzag_steps(place[:steps], bounds, ranks).clamp(0, length - 1) if zigzag else place.view(ranks, steps)
    side_by_side = gathered.movedim(0, -2).flatten(-2)
    labels = torch.zeros_like(side_by_side).index_copy_(-1, held.flatten(), side_by_side) if zigzag else side_by_side
    is_last = bounds[torch.searchsorted(bounds, place + 1).clamp(max=len(bounds) - 1)] == place + 1
    labels = labels.roll(-1, -1).masked_fill(is_last, ignore_index)
    if cu_seqlens is not None and not raises:
        sizes = bounds.diff()
        fits = (bounds[0] == 0) & (bounds[-1] == length) & ((sizes >= 0) & (sizes % pieces == 0)).all()
        labels = labels.where(fits, -2 if ignore_index == -1 else -1)
    return labels.index_select(-1, held[rank]).contiguous(), (labels != ignore_index).sum()


@next_labels.register_fake
def _(gathered: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return gathered.new_empty(gathered.shape[1:]), gathered.new_empty(())


def _zigzag_steps(local: Tensor, bounds: Tensor, ranks: int) -> Tensor:
    """``[ranks, steps]``: the global step of each local one. Of a document's 2P pieces, rank r has r and 2P - 1 - r."""
    document = (torch.searchsorted(bounds, local * ranks, right=True) - 1).clamp(0, len(bounds) - 2)
    start, piece = bounds[document], (bounds[document + 1] - bounds[document]) // (2 * ranks)
    within, rank = local - start // ranks, torch.arange(ranks, device=local.device)[:, None]
    return start + within + piece * torch.where(within < piece, rank, 2 * ranks - 2 - rank)


def _check(bounds: list[int], length: int, pieces: int) -> None:
    if bounds[0] != 0 or bounds[-1] != length:
        raise ValueError(
            f"cu_seqlens must run from 0 to {length}, a row's steps on all ranks together, "
            f"but runs from {bounds[0]} to {bounds[-1]}"
        )
    for start, stop in itertools.pairwise(bounds):
        if stop < start:
            raise ValueError(f"cu_seqlens must not decrease, but goes from {start} to {stop}")
        if (stop - start) % pieces:
            raise ValueError(
                f"in zigzag order on {pieces // 2} ranks a document's length must be a multiple of {pieces}, "
                f"but the one at {start}:{stop} has {stop - start} steps: pad it"
            )
