"""Shifting labels by ``ahead`` positions, where a row's positions are split across ranks and documents are packed.

A rank holds pieces of a row: one in contiguous order, and two of each document in zigzag order. A label that is more
than ``ahead`` positions into a piece is predicted from within that piece, so the ranks exchange just the first
``ahead`` labels of each. That message has the same size whatever a rank's length, so it can safely carry the length for
the ranks to compare.
"""

import torch
from torch import Tensor

from impls._core import documents, groups
from impls._core.documents import ROW_FACTS
from impls._core.groups import Groups
from impls.kernels.library import Op
from impls.kernels.options import Options

ORDERS = ("contiguous", "zigzag")

# What a rank's message holds before the labels: its ``row_facts``, and its number of labels that are predicted.
_PREDICTED, _LABELS = ROW_FACTS, ROW_FACTS + 1


def next_labels(
    labels: Tensor, cu_seqlens: Tensor | None, sp: Groups, zigzag: bool, ahead: int, options: Options
) -> tuple[Tensor, Tensor]:
    """Shift this rank's ``labels[..., S]`` left by ``ahead`` positions, across the sequence-parallel ranks ``sp``.

    Returns each position's target, ``[..., S]``, which is ``ignore_index`` at a document's end, and the number of
    targets that are not ignored on all those ranks together.
    """
    rank, ranks = groups.rank_and_size(sp)
    message = first_labels(labels, cu_seqlens, rank, ranks, zigzag, ahead, options)
    messages = groups.all_gather(message, sp).view(ranks, -1)
    return shifted(labels, messages, cu_seqlens, rank, zigzag, ahead, options)


@Op
def first_labels(
    labels: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, ahead: int, options: Options
) -> Tensor:
    """Build the flat tensor that this rank all-gathers so that the ranks can shift their labels.

    It holds this rank's length and checksums (``documents.row_facts``), its number of labels that some position
    predicts, and then the first labels of each contiguous piece of the sequence that it holds, ``[..., pieces, ahead]``
    flattened.
    """
    local_length = labels.shape[-1]
    boundaries = documents.boundaries(cu_seqlens, ranks * local_length, labels.device)
    positions, document = _global_positions(local_length, boundaries, rank, ranks, zigzag)
    is_predicted = (labels != options.ignore_index) & (positions - boundaries[document] >= ahead)
    sent = torch.arange(ahead if ranks > 1 else 0, device=labels.device)
    if zigzag:
        own_start = boundaries[:-1] // ranks
        sent = torch.stack([own_start, own_start + boundaries.diff() // (2 * ranks)], -1).view(-1, 1) + sent
    # What a short piece sends from beyond its end is never read.
    firsts = torch.nn.functional.pad(labels, (0, 1)).index_select(-1, sent.flatten().clamp(0, local_length))
    facts = documents.row_facts(labels, local_length, cu_seqlens, ranks, options)
    message = torch.cat([facts, is_predicted.sum().view(1), firsts.flatten()])
    return torch.nn.functional.pad(message, (0, documents.padded_size(len(message)) - len(message)))


@first_labels.register_fake
def _(
    labels: Tensor, cu_seqlens: Tensor | None, rank: int, ranks: int, zigzag: bool, ahead: int, *others: object
) -> Tensor:
    per_row = _pieces(cu_seqlens, zigzag) * ahead if ranks > 1 else 0
    return labels.new_empty(documents.padded_size(_LABELS + labels.new_empty(labels.shape[:-1]).numel() * per_row))


@Op
def shifted(
    labels: Tensor,
    messages: Tensor,
    cu_seqlens: Tensor | None,
    rank: int,
    zigzag: bool,
    ahead: int,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Return each local position's target, ``[..., S]``, and the count of those not ignored on all ranks.

    ``messages[ranks, size]`` is every rank's ``first_labels``, which supply the labels that other ranks hold. Ranks
    that differ, or a bad ``cu_seqlens``, are treated as in ``documents.checked``.
    """
    ranks, local_length, pieces = len(messages), labels.shape[-1], _pieces(cu_seqlens, zigzag)
    boundaries = documents.boundaries(cu_seqlens, ranks * local_length, labels.device)
    positions, document = _global_positions(local_length, boundaries, rank, ranks, zigzag)
    target = labels.roll(-ahead, -1)
    if ranks > 1:
        owner, piece, offset = _piece_at(positions + ahead, boundaries, local_length, ranks, zigzag)
        sent = messages[:, _LABELS:][:, : labels.shape[:-1].numel() * pieces * ahead]
        firsts = sent.reshape(ranks, *labels.shape[:-1], pieces * ahead).movedim(0, -2).flatten(-2)
        index = ((owner * pieces + piece) * ahead + offset).clamp(0, ranks * pieces * ahead - 1)
        target = torch.where(offset < ahead, firsts.index_select(-1, index), target)
    target = target.masked_fill(boundaries[document + 1] - positions <= ahead, options.ignore_index)
    target = documents.checked(target, messages[:, :ROW_FACTS], cu_seqlens, zigzag, options)
    return target.contiguous(), messages[:, _PREDICTED].sum()


@shifted.register_fake
def _(labels: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return labels.new_empty(labels.shape), labels.new_empty(())


def _pieces(cu_seqlens: Tensor | None, zigzag: bool) -> int:
    """Count the contiguous pieces of a row that each rank holds."""
    return 2 * documents.count(cu_seqlens) if zigzag else 1


def _document_at(positions: Tensor, boundaries: Tensor, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each global position its document's index, start, and length divided by ``2 * ranks``."""
    document = documents.containing(positions, boundaries)
    return document, boundaries[document], (boundaries[document + 1] - boundaries[document]) // (2 * ranks)


def _global_positions(length: int, boundaries: Tensor, rank: int, ranks: int, zigzag: bool) -> tuple[Tensor, Tensor]:
    """Return where this rank's ``length`` positions lie in the whole row, and the index of each one's document."""
    local = torch.arange(length, device=boundaries.device)
    if not zigzag:
        positions = rank * length + local
        return positions, documents.containing(positions, boundaries)
    document, start, size = _document_at(local * ranks, boundaries, ranks)
    within = local - start // ranks  # of a document's 2P pieces, rank r has r and 2P - 1 - r
    return start + within + size * torch.where(within < size, rank, 2 * ranks - 2 - rank), document


def _piece_at(
    positions: Tensor, boundaries: Tensor, local_length: int, ranks: int, zigzag: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Locate global positions: the rank that holds each, in which of its pieces, and how far into that piece."""
    if not zigzag:
        return positions // max(local_length, 1), torch.zeros_like(positions), positions % max(local_length, 1)
    document, start, size = _document_at(positions, boundaries, ranks)
    within, size = positions - start, size.clamp(min=1)
    index = within // size
    is_second = index >= ranks
    return torch.where(is_second, 2 * ranks - 1 - index, index), 2 * document + is_second, within % size
