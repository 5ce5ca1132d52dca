"""What the Triton kernels that walk along rows share: finding a row, reading it in vectors, and a few functions.

A program takes ROWS rows and walks ``blocks`` blocks of BLOCK columns along them. The grid's second axis splits the
rows' length, which keeps a GPU busy when there are few tokens. Wide rows get a program each, and narrow ones share one.

A VECTOR other than 0 is the number of elements in 16 bytes, and comes with one contiguous row to a program. The row's
*body*, from its first aligned address on, is then read in whole vectors whatever its width. Its *ends*, the few columns
before and after the body, are taken together as one small block.

Running sums are kept for each of LANES *lanes*. For narrow rows a lane is a row. For a wide row it is a thread: each
thread keeps the maximum and the sums of the elements that it loaded itself, so the loop over a row has no barrier and
no shuffle, and the threads are joined once, after it.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl
from triton.language import int32 as i32

# ``exp(x)`` is taken as ``exp2(x * LOG2_E)``, with the factor folded into the temperature's: one instruction, not five.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def is_on(given, NAME: tl.constexpr, KIND: tl.constexpr):
    """Return whether the option NAME is on in a kernel that was compiled as the variant KIND.

    That is the constant ``KIND == NAME``, except in the variant "general", where it is the run-time ``given != 0``.
    """
    return ((given != 0) & (KIND == "general")) | (KIND == NAME)


@triton.jit
def row_offset(row, inner, outer_stride, inner_stride):
    return (row // inner) * outer_stride + (row % inner) * inner_stride


@triton.jit
def body(base, tile, row, inner, outer_stride, inner_stride, VECTOR: tl.constexpr):
    """Return pointers to each row's first 16-byte-aligned element, and the number of columns skipped to reach it.

    With a VECTOR of 0, alignment is not used: the pointers are to each row's first element, and the number is 0.
    """
    if VECTOR == 0:
        pointers = (base + row_offset(row, inner, outer_stride, inner_stride))[:, None]
        head = 0
    else:
        offset = row_offset(tile, inner, outer_stride, inner_stride)
        aligned = (offset + VECTOR - 1) // VECTOR * VECTOR
        pointers = tl.multiple_of(base + aligned, 16)
        head = (aligned - offset).to(i32)
    return pointers, head


@triton.jit
def ends(head, length, width, LANES: tl.constexpr):
    """Return the ``[1, LANES]`` columns before and after a row's aligned part, and a mask of those that exist.

    The aligned part starts ``head`` columns into the row and has ``length`` columns; the result counts from its start.
    If the row is split over programs, the mask is false in all but the first.
    """
    lane = tl.arange(0, LANES)[None, :]
    col = tl.where(lane < head, lane - head, lane - head + length)
    return col, col + head < tl.where(tl.program_id(1) == 0, width, 0)


@triton.jit
def block_columns(block, blocks, BLOCK: tl.constexpr):
    """Return the ``[1, BLOCK]`` columns of this program's block number ``block``."""
    return (tl.program_id(1) * blocks + block) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def by_lane(block, LANES: tl.constexpr, VECTOR: tl.constexpr):
    """Reshape a loaded ``[ROWS, n]`` block to ``[LANES, m]``, with one row for each running sum.

    A wide row has a sum for each thread, and narrow rows have one each. No element leaves its thread, so this is free.
    """
    if block.shape[0] != LANES:
        each: tl.constexpr = block.shape[1] // LANES
        run: tl.constexpr = VECTOR if VECTOR != 0 and each > 1 else 1
        block = block.reshape(each // run, LANES, run).permute(1, 0, 2).reshape(LANES, each)
    return block


@triton.jit
def origin(peak):
    """Return the value to subtract from logits before ``exp``: their running maximum ``peak``, or 0 if it is -inf.

    Subtracting -inf from -inf would give NaN.
    """
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def rise(peak, raised):
    """Return how much a running maximum grows, ``raised - peak``, or 0 if the old maximum ``peak`` is -inf."""
    return tl.where(peak == float("-inf"), 0.0, raised - peak)


@triton.jit
def exp2(x):
    """Return ``2 ** x``, subnormal results included. A GPU's ``exp2`` flushes those to 0, but a product does not."""
    is_tiny = x < -126.0
    power = tl.exp2(tl.where(is_tiny, 0.5 * x, x))
    return tl.where(is_tiny, power * power, power)


@triton.jit
def log(y, less_one):
    """Return ``log(y)`` for a normal ``y``. ``less_one`` is ``y - 1`` from before ``y`` was rounded."""
    if y.dtype == tl.float64:
        result = tl.log(y)
    else:
        bits = y.to(i32, bitcast=True)
        exponent = (bits - 0x3F3504F3) >> 23  # what is left of y is then between the roots of 1/2 and of 2
        x = tl.where(exponent == 0, less_one, (bits - (exponent << 23)).to(tl.float32, bitcast=True) - 1.0)
        # A minimax polynomial, whose relative error is 4e-9.
        fit = (((-0.0762182772 * x + 0.129045159) * x - 0.132430092) * x + 0.141818136) * x - 0.166090786
        fit = (((fit * x + 0.200019747) * x - 0.250015825) * x + 0.333333254) * x - 0.499999881
        result = fit * x * x + x + exponent.to(tl.float32) * 0.693147181
    return result


@triton.jit
def tanh(x):
    """Return ``tanh(x)`` to a few units in the last place. The exponential form cancels near 0, where a fit is used."""
    square, near = x * x, tl.abs(x) < 0.625
    if x.dtype == tl.float64:  # Lambert's continued fraction, cut where it reaches fp64's precision
        above = ((36.0 * square + 6930.0) * square + 270270.0) * square + 2027025.0
        below = (((square + 630.0) * square + 51975.0) * square + 945945.0) * square + 2027025.0
        decay = tl.exp(-2.0 * tl.abs(x))
        above = tl.where(near, x * above, tl.where(x < 0, decay - 1.0, 1.0 - decay))
        result = above / tl.where(near, below, 1.0 + decay)
    else:  # a minimax polynomial, whose relative error is 5e-9
        fit = (((-0.00570493378 * square + 0.0206390414) * square - 0.0537397005) * square + 0.133314416) * square
        growth = tl.exp2(tl.abs(x) * (2 * LOG2_E)) + 1.0
        size = 1.0 - 2.0 * tl.rsqrt(growth * growth)  # two instructions, where a division takes eight
        far = (size.to(i32, bitcast=True) | (x.to(i32, bitcast=True) & -(2**31))).to(tl.float32, bitcast=True)
        result = tl.where(near, (fit - 0.333332807) * square * x + x, far)
    return result
