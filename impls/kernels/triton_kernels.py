"""The Triton kernels: one pass over the logits each. ``interface.py`` has the arithmetic.

A program takes ROWS rows and walks along them BLOCK columns at a time. Optional inputs are None, which
Triton compiles away. Temperature and cap arrive in memory, as a float argument would be cut to fp32.
"""

import triton
import triton.language as tl


@triton.jit
def _row_pointers(base, row, inner, outer_stride, inner_stride):
    return (base + (row // inner) * outer_stride + (row % inner) * inner_stride)[:, None]


@triton.jit
def _tanh(x):
    # Near 0 the exponential form cancels, so take Lambert's continued fraction, cut where it reaches
    # fp64 precision on |x| < 0.625. Its coefficients are integers that fp32 holds exactly.
    square = x * x
    above = ((36.0 * square + 6930.0) * square + 270270.0) * square + 2027025.0
    below = (((square + 630.0) * square + 51975.0) * square + 945945.0) * square + 2027025.0
    decay = tl.exp(-2.0 * tl.abs(x))
    near = tl.abs(x) < 0.625
    above = tl.where(near, x * above, tl.where(x < 0, decay - 1.0, 1.0 - decay))
    return above / tl.where(near, below, 1.0 + decay)


@triton.jit
def _scales(inverse_temperature, softcap, row, live, WORK: tl.constexpr):
    """Per row, the factor inside the soft cap's tanh, and the one on distances."""
    inside = tl.full(row.shape, 1.0, WORK)
    outside = tl.full(row.shape, 1.0, WORK)
    if inverse_temperature is not None:
        if softcap is None:
            outside = tl.load(inverse_temperature + row, live, 1.0)
        else:
            inside = tl.load(inverse_temperature + row, live, 1.0)
    if softcap is not None:
        inside = inside / tl.load(softcap)
    return inside, outside


@triton.jit
def _load(pointers, mask, WORK: tl.constexpr):
    return tl.load(pointers, mask, 0.0).to(WORK)


@triton.jit
def _round_to_bf16(x):
    """Round to nearest even by hand: the interpreter's own conversion truncates."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def stats_kernel(
    logits, column, weights, inverse_temperature, softcap, out,
    rows, inner, width, x_outer, x_inner, x_step, w_outer, w_inner, w_step,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_rows = _row_pointers(logits, row, inner, x_outer, x_inner)
    inside, outside = _scales(inverse_temperature, softcap, row, live, WORK)

    peak = tl.full([ROWS], float("-inf"), WORK)
    total = tl.zeros([ROWS], WORK)
    spread = tl.zeros([ROWS], WORK)
    mass = tl.zeros([ROWS], WORK)
    moment = tl.zeros([ROWS], WORK)
    for start in range(0, width, BLOCK):
        col = (start + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        mask = live[:, None] & (col < width)
        y = _load(x_rows + col * x_step, mask, WORK)
        if softcap is not None:
            y = _tanh(y * inside[:, None]) * tl.load(softcap)
        y = tl.where(mask, y, float("-inf"))

        # While a row has shown only -inf, measure from 0: -inf minus -inf would be NaN.
        raised = tl.maximum(peak, tl.max(y, 1))
        origin = tl.where(raised == float("-inf"), 0.0, raised)
        rise = tl.where(peak == float("-inf"), 0.0, (origin - peak) * outside)
        shrink = tl.exp(-rise)
        d = (y - origin[:, None]) * outside[:, None]
        exp = tl.exp(d)
        if SPREAD:
            if weights is None:
                w = mask.to(WORK)
            else:
                w = _load(_row_pointers(weights, row, inner, w_outer, w_inner) + col * w_step, mask, WORK)
            spread += mass * rise - tl.sum(tl.where(w == 0, 0.0, w * d), 1)
            mass += tl.sum(w, 1)
        if MOMENT:
            moment = tl.where(shrink == 0, 0.0, shrink * moment + (shrink * rise) * total)
            moment -= tl.sum(tl.where(exp == 0, 0.0, exp * d), 1)
        total = total * shrink + tl.sum(exp, 1)
        peak = raised

    at = tl.load(column + row, live, -1)[:, None]
    target = tl.sum(_load(x_rows + at * x_step, (at >= 0) & (at < width), WORK), 1)
    if softcap is not None:
        target = _tanh(target * inside) * tl.load(softcap)

    plane = out + row
    tl.store(plane, peak, live)
    plane += rows
    tl.store(plane, total, live)
    plane += rows
    tl.store(plane, target, live)
    if SPREAD:
        plane += rows
        tl.store(plane, spread, live)
        plane += rows
        tl.store(plane, mass, live)
    if MOMENT:
        tl.store(plane + rows, moment, live)


@triton.jit
def grad_kernel(
    logits, column, weights, inverse_temperature, softcap, peaks, coefficients, out,
    rows, inner, width, x_outer, x_inner, x_step, w_outer, w_inner, w_step, out_outer, out_inner, out_step,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr, CHAIN: tl.constexpr, ROUND_BF16: tl.constexpr,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_rows = _row_pointers(logits, row, inner, x_outer, x_inner)
    out_rows = _row_pointers(out, row, inner, out_outer, out_inner)
    inside, outside = _scales(inverse_temperature, softcap, row, live, WORK)
    at = tl.load(column + row, live, -1)[:, None]
    peak = tl.load(peaks + row, live, 0.0)[:, None]

    plane = coefficients + row
    on_exp = tl.load(plane, live, 0.0)[:, None]
    plane += rows
    on_target = tl.load(plane, live, 0.0)[:, None]
    plane += rows
    on_weight = tl.load(plane, live, 0.0)[:, None]
    on_moment = tl.load(plane + rows, live, 0.0)[:, None]
    idle = (on_exp == 0) & (on_target == 0) & (on_weight == 0) & (on_moment == 0)

    for start in range(0, width, BLOCK):
        col = (start + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        mask = live[:, None] & (col < width)
        y = _load(x_rows + col * x_step, mask, WORK)
        if softcap is not None:
            tanh = _tanh(y * inside[:, None])
            y = tanh * tl.load(softcap)
        d = (y - peak) * outside[:, None]
        exp = tl.exp(d)
        grad = exp * on_exp - tl.where(col == at, on_target, 0.0)
        if MOMENT:
            grad += tl.where(exp == 0, 0.0, exp * d) * on_moment
        if SPREAD:
            if weights is None:
                grad -= on_weight
            else:
                w_rows = _row_pointers(weights, row, inner, w_outer, w_inner)
                grad -= on_weight * _load(w_rows + col * w_step, mask, WORK)
        if CHAIN:
            grad *= (1.0 - tanh) * (1.0 + tanh)
        grad = tl.where(idle, 0.0, grad)
        if ROUND_BF16:
            tl.store(out_rows + col * out_step, _round_to_bf16(grad), mask)
        else:
            tl.store(out_rows + col * out_step, grad, mask)
