"""The boundaries of the documents that are packed into a row, and the checks that the ranks agree on the row."""

import itertools

import torch
from torch import Tensor

from impls import kernels
from impls._core import validation
from impls.kernels import headers
from impls.kernels.headers import BAD_DOCUMENTS, OTHER_DOCUMENTS, OTHER_SETTINGS, UNEQUAL_LENGTHS
from impls.kernels.interface import HEADER, SETTINGS
from impls.kernels.library import shape_preserving_op
from impls.kernels.options import Options

ROW_FACTS = 4
_PADDING = 256
_ANY_CAUSE = (
    "impls: cu_seqlens does not fit the row, or the ranks of sp_group differ in it, in their numbers of positions or "
    "in an option. To learn which, run on a CPU, or pass validate=True if the loss has it"
)


def boundaries(cu_seqlens: Tensor | None, length: int, device: torch.device) -> Tensor:
    """Return the documents' boundaries as int64. Without ``cu_seqlens`` the row is one document, ``[0, length]``."""
    return torch.arange(2, device=device) * length if cu_seqlens is None else cu_seqlens.long().contiguous()


def count(cu_seqlens: Tensor | None) -> int:
    return 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def containing(positions: Tensor, edges: Tensor) -> Tensor:
    """Return the index of each position's document. It is a valid index even if the boundaries ``edges`` are bad."""
    return (torch.searchsorted(edges, positions, right=True) - 1).clamp(0, len(edges) - 2)


def row_facts(target: Tensor, length: int, cu_seqlens: Tensor | None, ranks: int, options: Options) -> Tensor:
    """Return int64 ``[ROW_FACTS]``, which the ranks of ``sp_group`` compare: ``length``, and three checksums.

    They cover the plain options, the tensor options such as ``class_weight``, and the rows' shape and boundaries.
    """
    facts = target.new_full([ROW_FACTS], length)
    if ranks > 1:
        header = target.new_empty(HEADER, dtype=torch.float64)
        of_edges = options._replace(
            ignores=False, token_temperature=None, token_checksum=None, token_shape=list(target.shape[:-1])
        )
        edges = target.new_empty(0) if cu_seqlens is None else cu_seqlens.long()
        kernels.write_header(edges, 0, 0, of_edges, header)
        facts[1:] = header[SETTINGS:]
    return facts


def padded_size(size: int) -> int:
    """Round up a collective's size, so that a small difference in ``cu_seqlens`` or ``ahead`` does not change it."""
    return (size + _PADDING - 1) // _PADDING * _PADDING


def checked(target: Tensor, facts: Tensor, cu_seqlens: Tensor | None, zigzag: bool, options: Options) -> Tensor:
    """Return ``target[..., S]``, if the ranks' ``row_facts`` match and ``cu_seqlens`` fits their whole row.

    ``facts`` is ``[ranks, ROW_FACTS]``. On a mismatch this raises if ``options.raises``. Otherwise it returns
    out-of-range class ids that encode the cause, which all ranks report after a later collective.
    """
    ranks = len(facts)
    if cu_seqlens is None and ranks == 1:
        return target
    length, multiple = ranks * target.shape[-1], 2 * ranks if zigzag else 1
    edges = boundaries(cu_seqlens, length, target.device)
    if options.raises and options.checks_on_host:
        _check_facts(facts.tolist(), options)
        _check_documents(edges.tolist(), length, multiple)
        return target
    sizes = edges.diff()
    fits = (edges[0] == 0) & (edges[-1] == length) & ((sizes >= 0) & (sizes % multiple == 0)).all()
    matches = (facts == facts[0]).all(0)
    if options.raises:
        headers.assert_on_device(fits & matches.all(), _ANY_CAUSE)
        return target
    same_length, same_settings, same_constants, same_documents = matches
    target = target.where(fits, BAD_DOCUMENTS).where(same_documents, OTHER_DOCUMENTS)
    return target.where(same_settings & same_constants, OTHER_SETTINGS).where(same_length, UNEQUAL_LENGTHS)


@shape_preserving_op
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


def _check_facts(facts: list[list[int]], options: Options) -> None:
    lengths, settings, constants, documents = (list(column) for column in zip(*facts, strict=True))
    if len(set(lengths)) > 1:
        raise ValueError(f"the ranks of sp_group must hold equally many positions, but hold {lengths}: pad the rows")
    headers.check_settings(settings, constants, options)
    if len(set(documents)) > 1:
        raise ValueError(headers.FAULTS[OTHER_DOCUMENTS])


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
