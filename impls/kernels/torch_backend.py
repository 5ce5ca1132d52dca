"""The kernels as torch ops, a block of rows at a time so that temporaries stay small."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from impls.kernels import interface as at
from impls.kernels.interface import Rows

# Elements per block: one that fits the L2 cache, or one that hides a GPU's launch latency.
CPU_BLOCK = 1 << 17
GPU_BLOCK = 1 << 24

Block = tuple[slice, slice]


def row_stats(rows: Rows, out: Tensor) -> None:
    for block in _blocks(rows.logits):
        stats = out[:, block[0], block[1]]
        y = rows.logits[block].to(at.working_dtype(rows.logits.dtype))
        if rows.softcap is not None:
            y = _tanh(rows, block, y).mul_(rows.softcap)
        peak = y.amax(-1)
        column, owned = _target(rows, block)
        stats[at.PEAK] = peak
        stats[at.TARGET] = torch.where(owned, y.gather(-1, column), 0).squeeze(-1)
        d = _distances(rows, block, y, peak.masked_fill(peak == -math.inf, 0))
        if rows.spread and rows.weights is None:
            stats[at.SPREAD] = -d.sum(-1)
            stats[at.MASS] = d.shape[-1]
        elif rows.weights is not None:
            w = rows.weights[block].to(d.dtype)
            stats[at.SPREAD] = -(w * d).masked_fill_(w == 0, 0).sum(-1)
            stats[at.MASS] = w.sum(-1)
        if rows.moment:
            exp = d.exp()
            stats[at.MOMENT] = -_finite_(d).mul_(exp).sum(-1)
        else:
            exp = d.exp_()
        stats[at.SUM] = exp.sum(-1)


def row_grad(rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
    idle = (coefficients == 0).all(0).unsqueeze(-1)
    any_idle = not idle.is_cpu or bool(idle.any())  # asking a GPU would be a host sync
    for block in _blocks(rows.logits):
        on = coefficients[:, block[0], block[1], None]
        y = rows.logits[block].to(peak.dtype)
        if rows.softcap is not None:
            tanh = _tanh(rows, block, y)
            y = tanh * rows.softcap
        d = _distances(rows, block, y, peak[block])
        if rows.moment:
            grad = d.exp().mul_(_finite_(d).mul_(on[at.ON_MOMENT]).add_(on[at.ON_EXP]))
        else:
            grad = d.exp_().mul_(on[at.ON_EXP])
        column, owned = _target(rows, block)
        grad.scatter_(-1, column, grad.gather(-1, column) - torch.where(owned, on[at.ON_TARGET], 0))
        if rows.spread:
            grad -= on[at.ON_WEIGHT] if rows.weights is None else on[at.ON_WEIGHT] * rows.weights[block]
        if rows.softcap is not None and chain:
            grad *= (1 - tanh) * (1 + tanh)
        if any_idle:
            grad.masked_fill_(idle[block], 0)
        out[block] = grad


def _blocks(logits: Tensor) -> Iterator[Block]:
    outer, inner, width = logits.shape
    count = max(1, (CPU_BLOCK if logits.is_cpu else GPU_BLOCK) // width)
    outer_step = max(1, count // inner)
    for a in range(0, outer, outer_step):
        for b in range(0, inner, count):
            yield slice(a, a + outer_step), slice(b, b + count)


def _tanh(rows: Rows, block: Block, x: Tensor) -> Tensor:
    assert rows.softcap is not None
    x = x / rows.softcap
    if rows.inverse_temperature is not None:
        x *= rows.inverse_temperature[block].unsqueeze(-1)
    return x.tanh_()


def _distances(rows: Rows, block: Block, y: Tensor, peak: Tensor) -> Tensor:
    d = y - peak.unsqueeze(-1)
    if rows.inverse_temperature is not None and rows.softcap is None:
        d *= rows.inverse_temperature[block].unsqueeze(-1)
    return d


def _target(rows: Rows, block: Block) -> tuple[Tensor, Tensor]:
    """A column that is safe to index for each row, and whether it really is the target."""
    column = rows.column[block].unsqueeze(-1)
    safe = column.clamp(0, rows.logits.shape[-1] - 1)
    return safe, safe == column


def _finite_(d: Tensor) -> Tensor:
    """Make ``d * exp(d)`` 0 on masked columns, not NaN."""
    return d.masked_fill_(d == -math.inf, 0)
