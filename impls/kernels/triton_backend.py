"""Launching the Triton kernels: tile shapes and arguments. Nothing here waits for the device."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from impls.kernels import triton_kernels
from impls.kernels.interface import Rows, working_dtype

INTERPRETED = not isinstance(triton_kernels.stats_kernel, triton.JITFunction)
NUM_WARPS = 8


def row_stats(rows: Rows, out: Tensor) -> None:
    _launch(triton_kernels.stats_kernel, rows, out=out)


def row_grad(rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
    _launch(
        triton_kernels.grad_kernel,
        rows,
        peaks=peak,
        coefficients=coefficients,
        out=out,
        **_strides("out", out),
        CHAIN=chain and rows.softcap is not None,
        ROUND_BF16=INTERPRETED and out.dtype == torch.bfloat16,
    )


def _tile(rows: Rows) -> tuple[int, int]:
    """Rows and columns per step of a program: as many elements as stay in registers."""
    logits = rows.logits
    plain = logits.stride(-1) == 1 and rows.weights is None and rows.softcap is None
    elements = 4096 if plain else 1024
    if logits.dtype == torch.float64:
        elements //= 4
    block = min(max(16, triton.next_power_of_2(logits.shape[-1])), elements)
    # Several rows share a program only while they are narrow: each one costs registers of its own.
    return max(1, min(elements, 1024) // block), block


def _strides(name: str, tensor: Tensor | None) -> dict[str, int]:
    outer, inner, step = (0, 0, 0) if tensor is None else tensor.stride()
    return {f"{name}_outer": outer, f"{name}_inner": inner, f"{name}_step": step}


def _launch(kernel: Any, rows: Rows, **arguments: Any) -> None:
    logits = rows.logits
    outer, inner, width = logits.shape
    work = working_dtype(logits.dtype)
    tile_rows, block = _tile(rows)
    # The interpreter computes with numpy, which would warn of the infinities in masked lanes.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(logits):
        kernel[(triton.cdiv(outer * inner, tile_rows),)](
            logits=logits,
            column=rows.column,
            weights=rows.weights,
            inverse_temperature=rows.inverse_temperature,
            softcap=None if rows.softcap is None else logits.new_full((1,), rows.softcap, dtype=work),
            rows=outer * inner,
            inner=inner,
            width=width,
            **_strides("x", logits),
            **_strides("w", rows.weights),
            **arguments,
            SPREAD=rows.spread,
            MOMENT=rows.moment,
            WORK=tl.float64 if work == torch.float64 else tl.float32,
            ROWS=tile_rows,
            BLOCK=block,
            num_warps=NUM_WARPS,
            # Safe because the peak is subtracted before any scaling: no product meets its own rounding.
            enable_fp_fusion=True,
        )
