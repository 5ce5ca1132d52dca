"""The reference kernels, in torch ops, for a softmax over k classes per token. The native back end uses them too."""

import torch
from torch import Tensor

from impls.kernels import checksums, torch_backend
from impls.kernels.candidate_interface import IGNORED, PADDING, Located
from impls.kernels.options import NO_ID, Options
from impls.kernels.sparse_interface import NOTHING
from impls.kernels.torch_top_k import has_repeats


def locate(ids: Tensor, sorted_ids: Tensor, target: Tensor, has_target: bool, width: int, options: Options) -> Located:
    kept, (has_slot, slot) = torch_backend.kept_tokens(target, options), find_target(ids, target, has_target)
    lowest, highest = sorted_ids[:, 0], sorted_ids[:, -1]
    reported = torch.where(
        lowest < PADDING, lowest.clamp(min=NO_ID + 1), highest.where(has_slot & ~has_repeats(sorted_ids), -1)
    )
    columns = ids - options.vocab_start
    columns.masked_fill_((columns < 0) | (columns >= width) | ~kept[:, None], NOTHING)  # padding is below any shard
    is_here = columns.gather(-1, slot[:, None])[:, 0] != NOTHING
    checksum = ids.new_zeros(len(ids), dtype=torch.float64)
    if options.settings:
        checksum = checksums.total(checksums.scramble(ids - PADDING), target.flatten())
    return Located(columns, slot.where(is_here, NOTHING).where(kept, IGNORED), reported.where(kept, NO_ID), checksum)


def find_target(ids: Tensor, target: Tensor, has_target: bool) -> tuple[Tensor, Tensor]:
    """Return whether each token's target is among ``ids[tokens, k]``, and where. With no targets, any class will do."""
    if not has_target:
        return (ids != PADDING).max(-1)
    is_found, slot = (ids == target.reshape(-1, 1)).max(-1)
    return is_found & (target.flatten() != PADDING), slot


def gather(logits: Tensor, columns: Tensor, out: Tensor) -> None:
    index = columns.clamp(min=0).view(*logits.shape[:-1], -1)
    out.copy_(logits.gather(-1, index).view(columns.shape)).masked_fill_(columns == NOTHING, 0)


def scatter(values: Tensor, columns: Tensor, width: int, out: Tensor) -> None:
    places = columns + width * torch.arange(len(columns), device=columns.device).unsqueeze(-1)
    places.masked_fill_(columns == NOTHING, len(out) - 1)  # filtering those out would be a host sync
    out.index_copy_(0, places.flatten(), values.flatten().to(out.dtype))
