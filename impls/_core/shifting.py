"""Shifting labels by one position, where a row's positions are split across ranks and documents are packed.

A rank holds pieces of a row: one in contiguous order, and two of each document in zigzag order. Only a piece's last
position needs another rank's label, so the ranks exchange just the first label of each piece. That message has the same
size whatever a rank's length, so it can safely carry the length for the ranks to compare.
"""

import itertools

import torch
from torch import Tensor

from impls._core import groups, validation
from impls._core.groups import Groups
from impls.kernels.library import Op

ORDERS = ("contiguous", "zigzag")

# What a rank's message holds before the labels: its number of positions, and of labels that are predicted.
_LENGTH, _PREDICTED, _LABELS = 0, 1, 2

# Where an error cannot be raised yet, every label becomes one of these ids. The loss is then NaN, and the id says why.
_UNEQUAL_LENGTHS, _BAD_DOCUMENTS = -(2**40) - 1, -(2**40) - 2
FAULTS: dict[float, str] = {
    _UNEQUAL_LENGTHS: "the ranks of sp_group must hold equally many positions, but do not",
    _BAD_DOCUMENTS: "cu_seqlens must run from 0 to a row's length over all ranks and never decrease, and in "
    "zigzag order each document's length must be a multiple of twice the ranks of sp_group. "
    "validate=True says which of these fails",
}


def next_labels(
    labels: Tensor, cu_seqlens: Tensor | None, sp: Groups, zigzag: bool, ignore_index: int, raises: bool
) -> tuple[Tensor, Tensor]:
    """Shift this rank's ``labels[..., S]`` left by one position, across the sequence-parallel ranks ``sp``.

    Returns each position's target, ``[..., S]``, which is ``ignore_index`` at a document's end, and the number of
    targets that are not ignored on all those ranks together.
    """
    rank, ranks = groups.rank_and_size(sp)
    message = first_labels(labels, cu_seqlens, rank, ranks, zigzag, ignore_index)
    messages = groups.all_gather(message, sp).view(ranks, -1)
    return shifted(labels, messages, cu_seqlens, rank, zigzag, ignore_index, raises)


@Op
def first_labels(
    labels: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, ignore_index: int
) -> Tensor:
    """Build the flat tensor that this rank all-gathers so that the ranks can shift their labels.

    It holds this rank's number of positions, its number of labels that some position predicts, and then the first label
    of each contiguous piece of the sequence that it holds, ``[..., pieces]`` flattened.
    """
    local_length = labels.shape[-1]
    boundaries = _boundaries(cu_seqlens, ranks * local_length, labels.device)
    is_predicted = (labels != ignore_index) & ~_is_among(
        _global_positions(local_length, boundaries, rank, ranks, zigzag), boundaries
    )
    starts = boundaries.new_zeros(1)
    if zigzag:
        own_start = boundaries[:-1] // ranks
        starts = (
            torch.stack([own_start, own_start + boundaries.diff() // (2 * ranks)], -1).flatten().clamp(0, local_length)
        )
    firsts = torch.nn.functional.pad(labels, (0, 1)).index_select(-1, starts)  # an empty piece may start at the end
    return torch.cat([labels.new_full([1], local_length), is_predicted.sum().view(1), firsts.flatten()])


@first_labels.register_fake
def _(labels: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, ignore_index: int) -> Tensor:
    return labels.new_empty(_LABELS + labels.new_empty(labels.shape[:-1]).numel() * _pieces(cu_seqlens, zigzag))


@Op
def shifted(
    labels: Tensor,
    messages: Tensor,
    cu_seqlens: Tensor | None,
    rank: int,
    zigzag: bool,
    ignore_index: int,
    raises: bool,
) -> tuple[Tensor, Tensor]:
    """Return each local position's next label, ``[..., S]``, and the count of those not ignored on all ranks.

    ``messages[ranks, size]`` is every rank's ``first_labels``, which supply the labels that other ranks hold. Unequal
    lengths or a bad ``cu_seqlens`` raise if ``raises``, and otherwise give class ids that make the loss NaN.
    """
    ranks, local_length, pieces = len(messages), labels.shape[-1], _pieces(cu_seqlens, zigzag)
    length, multiple = ranks * local_length, 2 * ranks if zigzag else 1
    boundaries = _boundaries(cu_seqlens, length, labels.device)
    if raises:
        _check_lengths(messages[:, _LENGTH].tolist())
        _check_documents(boundaries.tolist(), length, multiple)

    following = _global_positions(local_length, boundaries, rank, ranks, zigzag) + 1
    target = labels.roll(-1, -1)
    if ranks > 1:
        owner, piece, is_first = _piece_at(following, boundaries, local_length, ranks, zigzag)
        firsts = messages[:, _LABELS:].reshape(ranks, *labels.shape[:-1], pieces).movedim(0, -2).flatten(-2)
        from_another_piece = firsts.index_select(-1, (owner * pieces + piece).clamp(0, ranks * pieces - 1))
        target = torch.where(is_first, from_another_piece, target)
    target = target.masked_fill(_is_among(following, boundaries), ignore_index)
    if not raises and (cu_seqlens is not None or ranks > 1):
        sizes = boundaries.diff()
        fits = (boundaries[0] == 0) & (boundaries[-1] == length) & ((sizes >= 0) & (sizes % multiple == 0)).all()
        target = target.where(fits, _BAD_DOCUMENTS).where(
            (messages[:, _LENGTH] == local_length).all(), _UNEQUAL_LENGTHS
        )
    return target.contiguous(), messages[:, _PREDICTED].sum()


@shifted.register_fake
def _(labels: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return labels.new_empty(labels.shape), labels.new_empty(())


@Op
def with_document_error(
    message: Tensor, cu_seqlens: Tensor | None, local_length: int, ranks: int, zigzag: bool
) -> Tensor:
    """Return a copy of ``message``, or an encoded error if ``cu_seqlens`` does not fit the whole row.

    ``message`` is the bytes that this rank all-gathers for ``validate=True``, so every rank will raise that error.
    """
    try:
        boundaries = _boundaries(cu_seqlens, ranks * local_length, message.device)
        _check_documents(boundaries.tolist(), ranks * local_length, 2 * ranks if zigzag else 1)
    except ValueError as error:
        return validation.error_message(error, message.device)
    return message.clone()


@with_document_error.register_fake
def _(message: Tensor, *others: object) -> Tensor:
    return torch.empty_like(message)


def _boundaries(cu_seqlens: Tensor | None, length: int, device: torch.device) -> Tensor:
    """Return the documents' boundaries as int64. Without ``cu_seqlens`` the row is one document, ``[0, length]``."""
    return torch.arange(2, device=device) * length if cu_seqlens is None else cu_seqlens.long().contiguous()


def _pieces(cu_seqlens: Tensor | None, zigzag: bool) -> int:
    """Count the contiguous pieces of a row that each rank holds."""
    documents = 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return 2 * documents if zigzag else 1


def _is_among(positions: Tensor, boundaries: Tensor) -> Tensor:
    """Return for each global position whether it is a document boundary."""
    return boundaries[torch.searchsorted(boundaries, positions).clamp(max=len(boundaries) - 1)] == positions


def _document_at(positions: Tensor, boundaries: Tensor, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each global position its document's index, start, and length divided by ``2 * ranks``."""
    document = (torch.searchsorted(boundaries, positions, right=True) - 1).clamp(0, len(boundaries) - 2)
    return document, boundaries[document], (boundaries[document + 1] - boundaries[document]) // (2 * ranks)


def _global_positions(local_length: int, boundaries: Tensor, rank: int, ranks: int, zigzag: bool) -> Tensor:
    """Map local positions to global ones. In zigzag order rank r has pieces r and 2P - 1 - r of each document."""
    local = torch.arange(local_length, device=boundaries.device)
    if not zigzag:
        return rank * local_length + local
    _, start, size = _document_at(local * ranks, boundaries, ranks)
    within = local - start // ranks
    return start + within + size * torch.where(within < size, rank, 2 * ranks - 2 - rank)


def _piece_at(
    positions: Tensor, boundaries: Tensor, local_length: int, ranks: int, zigzag: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Locate global positions: the rank that holds each, in which of its pieces, and whether it begins that piece."""
    if not zigzag:
        return positions // max(local_length, 1), torch.zeros_like(positions), positions % max(local_length, 1) == 0
    document, start, size = _document_at(positions, boundaries, ranks)
    within, size = positions - start, size.clamp(min=1)
    index = within // size
    is_second = index >= ranks
    return torch.where(is_second, 2 * ranks - 1 - index, index), 2 * document + is_second, within % size == 0


def _check_lengths(lengths: list[int]) -> None:
    if len(set(lengths)) > 1:
        raise ValueError(f"the ranks of sp_group must hold equally many positions, but hold {lengths}: pad the rows")


def _check_documents(boundaries: list[int], length: int, multiple: int) -> None:
    if boundaries[0] != 0 or boundaries[-1] != length:
        raise ValueError(
            f"cu_seqlens must run from 0 to {length}, a row's length over all ranks, "
            f"but runs from {boundaries[0]} to {boundaries[-1]}"
        )
    for start, stop in itertools.pairwise(boundaries):
        if stop < start:
            raise ValueError(f"cu_seqlens must not decrease, but goes from {start} to {stop}")
        if (stop - start) % multiple:
            raise ValueError(
                f"in zigzag order on {multiple // 2} ranks a document's length must be a multiple of {multiple}, "
                f"but the one at {start}:{stop} has {stop - start} positions: pad it"
            )
