"""Packing fp32 logits into 16 bits and back, inside Triton's row kernels. ``interface.py`` has the format."""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from impls.kernels import interface as at
from impls.kernels.triton_blocks import block_columns, ends, origin


@triton.jit
def _pack(source, destination, mask, row_origin, inverse_step):
    root = tl.sqrt(tl.maximum(row_origin - tl.load(source, mask, 0.0), 0.0))
    tl.store(destination, tl.minimum(root * inverse_step + 0.5, 1.0 * at.LAST_CODE).to(tl.uint16), mask)


@triton.jit
def pack_row(
    logits, codes, grid, live, top, span, caps, sizes,
    BLOCK: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write the codes and the grid of contiguous, aligned rows, whose codes must cover ``span`` below their ``top``."""
    length, width, blocks = sizes
    row_origin = origin(tl.where(caps, tl.minimum(top, (span / 2).to(tl.float32)), top))
    step = (tl.sqrt(span) / at.LAST_CODE).to(tl.float32)
    tl.store(grid, row_origin, live)
    tl.store(grid + 1, step, live)
    if VECTOR != 0:
        end, mine = ends(0, length, width, LANES)
        _pack(logits + end, codes + end, live & mine, row_origin, 1.0 / step)
    for block in tl.range(blocks, num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        _pack(logits + col, codes + col, live & (col < length), row_origin, 1.0 / step)


@triton.jit
def unpacked(codes, row_origin, step):
    """Return the logits that the fp32 ``codes`` stand for."""
    root = codes * step
    return tl.where(codes == at.LAST_CODE, float("-inf"), row_origin - root * root)
