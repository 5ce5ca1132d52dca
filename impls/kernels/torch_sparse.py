"""The reference kernels, in torch ops, for k of a head's logits per token. They gather a block of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from impls.kernels.sparse_interface import NOTHING
from impls.kernels.torch_backend import CPU_BLOCK, GPU_BLOCK


def products(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    for block in _blocks(len(hidden), columns.shape[1] * hidden.shape[1], out):
        terms = weight[columns[block].clamp(min=0)].to(out.dtype) * hidden[block, None]
        out[block] = terms.sum(-1).masked_fill_(columns[block] == NOTHING, 0)


def weighted_rows(source: Tensor, rows: Tensor, factors: Tensor, starts: Tensor, out: Tensor) -> None:
    sums = out.zero_() if out.dtype == factors.dtype else torch.zeros_like(out, dtype=factors.dtype)
    entries = torch.arange(len(rows), device=rows.device)
    owners = (torch.searchsorted(starts, entries, right=True) - 1).clamp_(0, len(out) - 1)
    for block in _blocks(len(rows), source.shape[1], out):
        terms = source[rows[block].clamp(min=0)].to(factors.dtype) * factors[block, None]
        sums.index_add_(0, owners[block], terms.masked_fill_(rows[block, None] == NOTHING, 0))
    if sums is not out:
        out.copy_(sums)


def _blocks(count: int, elements_each: int, like: Tensor) -> Iterator[slice]:
    step = max(1, (CPU_BLOCK if like.is_cpu else GPU_BLOCK) // max(elements_each, 1))
    return (slice(start, start + step) for start in range(0, count, step))
