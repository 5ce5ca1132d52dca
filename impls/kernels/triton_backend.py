"""Launching the Triton kernels: tile shapes and arguments. Nothing here waits for the device."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from impls.kernels import triton_kernels
from impls.kernels.interface import Rows, working_dtype

INTERPRETED = not isinstance(triton_kernels.stats_kernel, triton.JITFunction)
NUM_WARPS = 8
# Rows are split until there are about this many programs: several for each multiprocessor of a large GPU.
# The interpreter runs programs one after another, so there it is only enough to exercise the splitting.
PROGRAMS = 24 if INTERPRETED else 1024
MAX_PARTS = 64


class _Tiling(NamedTuple):
    rows: int  # to a program
    block: int
    steps: int  # blocks to a program
    parts: int  # programs to a row
    vector: int


def row_stats(rows: Rows, out: Tensor) -> None:
    tiling, count = _tile(rows), rows.column.numel()
    parts = out if tiling.parts == 1 else out.new_empty(tiling.parts, *out.shape)
    with _launching(out):
        _launch(triton_kernels.stats_kernel, rows, tiling, out=parts, part_stride=out.numel() * (tiling.parts > 1))
        if tiling.parts > 1:
            triton_kernels.join_kernel[(count,)](
                parts=parts,
                inverse_temperature=rows.inverse_temperature if rows.softcap is None else None,
                out=out,
                part_stride=out.numel(),
                count=tiling.parts,
                rows=count,
                SPREAD=rows.spread,
                MOMENT=rows.moment,
                PARTS=MAX_PARTS,
                num_warps=1,
                enable_fp_fusion=True,
            )


def row_grad(rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
    with _launching(out):
        _launch(
            triton_kernels.grad_kernel,
            rows,
            _tile(rows, out),
            peaks=peak,
            coefficients=coefficients,
            out=out,
            **_strides("out", out),
            CHAIN=chain and rows.softcap is not None,
        )


def _tile(rows: Rows, out: Tensor | None = None) -> _Tiling:
    """As many elements to a step as stay in registers."""
    logits, width = rows.logits, rows.logits.shape[-1]
    vector = 16 // logits.element_size()
    together = [logits] if out is None else [logits, out]
    aligned = all(t.stride(-1) == 1 and t.data_ptr() % 16 == 0 for t in together)
    aligned &= len({(t.stride(0) % vector, t.stride(1) % vector) for t in together}) == 1
    elements = 4096 if aligned and rows.weights is None and rows.softcap is None else 1024
    if logits.dtype == torch.float64:
        elements //= 4
    block = min(max(16, triton.next_power_of_2(width)), elements)
    # Several rows share a program only while they are narrow: each one costs registers of its own.
    tile_rows, blocks = max(1, min(elements, 1024) // block), triton.cdiv(width, block)
    steps = triton.cdiv(blocks, max(1, min(MAX_PARTS, PROGRAMS // rows.column.numel())))
    return _Tiling(tile_rows, block, steps, triton.cdiv(blocks, steps), vector if aligned and tile_rows == 1 else 0)


def _strides(name: str, tensor: Tensor | None) -> dict[str, int]:
    outer, inner, step = (0, 0, 0) if tensor is None else tensor.stride()
    return {f"{name}_outer": outer, f"{name}_inner": inner, f"{name}_step": step}


def _launching(on: Tensor) -> contextlib.AbstractContextManager[Any]:
    # The interpreter computes with numpy, which would warn of the infinities in masked lanes.
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(on)


def _launch(kernel: Any, rows: Rows, tiling: _Tiling, **arguments: Any) -> None:
    logits = rows.logits
    outer, inner, width = logits.shape
    work = working_dtype(logits.dtype)
    kernel[(triton.cdiv(outer * inner, tiling.rows), tiling.parts)](
        logits=logits,
        column=rows.column,
        weights=rows.weights,
        inverse_temperature=rows.inverse_temperature,
        softcap=None if rows.softcap is None else logits.new_full((1,), rows.softcap, dtype=work),
        rows=outer * inner,
        inner=inner,
        width=width,
        steps=tiling.steps,
        **_strides("x", logits),
        **_strides("w", rows.weights),
        **arguments,
        SPREAD=rows.spread,
        MOMENT=rows.moment,
        WORK=tl.float64 if work == torch.float64 else tl.float32,
        ROWS=tiling.rows,
        BLOCK=tiling.block,
        VECTOR=tiling.vector,
        num_warps=NUM_WARPS,
        # Safe because the peak is subtracted before any scaling: no product meets its own rounding.
        enable_fp_fusion=True,
    )
