"""The boundaries of the documents that are packed into a row, and the checks that they fit it."""

import itertools

import torch
from torch import Tensor

from impls._core import validation
from impls.kernels.headers import BAD_DOCUMENTS, UNEQUAL_LENGTHS
from impls.kernels.library import Op


def boundaries(cu_seqlens: Tensor | None, length: int, device: torch.device) -> Tensor:
    """Return the documents' boundaries as int64. Without ``cu_seqlens`` the row is one document, ``[0, length]``."""
    return torch.arange(2, device=device) * length if cu_seqlens is None else cu_seqlens.long().contiguous()


def count(cu_seqlens: Tensor | None) -> int:
    return 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def containing(positions: Tensor, edges: Tensor) -> Tensor:
    """Return the index of each position's document. It is a valid index even if the boundaries ``edges`` are bad."""
    return (torch.searchsorted(edges, positions, right=True) - 1).clamp(0, len(edges) - 2)


def checked(target: Tensor, lengths: Tensor, cu_seqlens: Tensor | None, zigzag: bool, raises: bool) -> Tensor:
    """Return ``target[..., S]``, if all ranks hold ``S`` positions and ``cu_seqlens`` fits their whole row.

    ``lengths`` has each rank's number of positions. If they don't fit, this ``raises``, or else returns class ids that
    make the loss NaN.
    """
    ranks = len(lengths)
    length, multiple = ranks * target.shape[-1], 2 * ranks if zigzag else 1
    if not raises and cu_seqlens is None and ranks == 1:
        return target
    edges = boundaries(cu_seqlens, length, target.device)
    if raises:
        _check_lengths(lengths.tolist())
        _check_documents(edges.tolist(), length, multiple)
        return target
    sizes = edges.diff()
    fits = (edges[0] == 0) & (edges[-1] == length) & ((sizes >= 0) & (sizes % multiple == 0)).all()
    return target.where(fits, BAD_DOCUMENTS).where((lengths == target.shape[-1]).all(), UNEQUAL_LENGTHS)


@Op
def with_document_error(
    message: Tensor, cu_seqlens: Tensor | None, local_length: int, ranks: int, zigzag: bool
) -> Tensor:
    """Return a copy of ``message``, or an encoded error if ``cu_seqlens`` does not fit the whole row.

    ``message`` is the bytes that this rank all-gathers for ``validate=True``, so every rank will raise that error.
    """
    try:
        edges = boundaries(cu_seqlens, ranks * local_length, message.device)
        _check_documents(edges.tolist(), ranks * local_length, 2 * ranks if zigzag else 1)
    except ValueError as error:
        return validation.error_message(error, message.device)
    return message.clone()


@with_document_error.register_fake
def _(message: Tensor, *others: object) -> Tensor:
    return torch.empty_like(message)


def _check_lengths(lengths: list[int]) -> None:
    if len(set(lengths)) > 1:
        raise ValueError(f"the ranks of sp_group must hold equally many positions, but hold {lengths}: pad the rows")


def _check_documents(edges: list[int], length: int, multiple: int) -> None:
    if edges[0] != 0 or edges[-1] != length:
        raise ValueError(
            f"cu_seqlens must run from 0 to {length}, a row's length over all ranks, "
            f"but runs from {edges[0]} to {edges[-1]}"
        )
    for start, stop in itertools.pairwise(edges):
        if stop < start:
            raise ValueError(f"cu_seqlens must not decrease, but goes from {start} to {stop}")
        if (stop - start) % multiple:
            raise ValueError(
                f"in zigzag order on {multiple // 2} ranks a document's length must be a multiple of {multiple}, "
                f"but the one at {start}:{stop} has {stop - start} positions: pad it"
            )
