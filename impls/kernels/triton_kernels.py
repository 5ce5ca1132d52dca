"""The Triton kernels: one pass over the logits each. ``interface.py`` has the arithmetic.

A program takes ROWS rows and walks ``steps`` blocks of BLOCK columns along them. The grid's second axis
splits the rows' length, which keeps a GPU busy when there are few tokens.

A VECTOR other than 0 is the number of elements in 16 bytes, and comes with one contiguous row to a program.
The row's body, from its first aligned address on, is then read in whole vectors whatever its width, and the
few columns before and after the body are taken together as one small block.

Optional inputs are None, which Triton compiles away. Temperature and cap arrive in memory, as a float argument
would be cut to fp32.
"""

import triton
import triton.language as tl


@triton.jit
def _offset(row, inner, outer_stride, inner_stride):
    return (row // inner) * outer_stride + (row % inner) * inner_stride


@triton.jit
def _body(base, row, inner, outer_stride, inner_stride, VECTOR: tl.constexpr):
    """Pointers to the rows' bodies, and the number of columns before them."""
    if VECTOR == 0:
        pointers = (base + _offset(row, inner, outer_stride, inner_stride))[:, None]
        head = 0
    else:
        offset = _offset(tl.program_id(0).to(tl.int64), inner, outer_stride, inner_stride)
        aligned = (offset + VECTOR - 1) // VECTOR * VECTOR
        pointers = base + aligned
        head = (aligned - offset).to(tl.int32)
    return pointers, head


@triton.jit
def _ends(head, length, width, VECTOR: tl.constexpr):
    """The columns before and after a body, counted from its start, and which of them this program takes."""
    lane = tl.arange(0, 2 * VECTOR)[None, :]
    col = tl.where(lane < head, lane - head, lane - head + length)
    return col, col + head < tl.where(tl.program_id(1) == 0, width, 0)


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
def _weights(weights, w_rows, w_step, col, mask, WORK: tl.constexpr):
    w = mask.to(WORK)
    if weights is not None:
        w = tl.load(weights + w_rows + col.to(tl.int64) * w_step, mask, 0.0).to(WORK)
    return w


@triton.jit
def _absorb(state, pointers, mask, w, inside, outside, softcap, SPREAD: tl.constexpr, MOMENT: tl.constexpr):
    """The running statistics after one more block."""
    peak, total, spread, mass, moment = state
    y = tl.load(pointers, mask, 0.0).to(peak.dtype)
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
        spread += mass * rise - tl.sum(tl.where(w == 0, 0.0, w * d), 1)
        mass += tl.sum(w, 1)
    if MOMENT:
        moment = tl.where(shrink == 0, 0.0, shrink * moment + (shrink * rise) * total)
        moment -= tl.sum(tl.where(exp == 0, 0.0, exp * d), 1)
    return raised, total * shrink + tl.sum(exp, 1), spread, mass, moment


@triton.jit
def _store_stats(plane, rows, live, state, target, SPREAD: tl.constexpr, MOMENT: tl.constexpr):
    peak, total, spread, mass, moment = state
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
def stats_kernel(
    logits, column, weights, inverse_temperature, softcap, out, part_stride,
    rows, inner, width, steps, x_outer, x_inner, x_step, w_outer, w_inner, w_step,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_body, head = _body(logits, row, inner, x_outer, x_inner, VECTOR)
    w_rows = _offset(row, inner, w_outer, w_inner)[:, None]
    inside, outside = _scales(inverse_temperature, softcap, row, live, WORK)

    zeros = tl.zeros([ROWS], WORK)
    state = (tl.full([ROWS], float("-inf"), WORK), zeros, zeros, zeros, zeros)
    length = width
    if VECTOR != 0:
        length = (width - head) // VECTOR * VECTOR
        ends, mine = _ends(head, length, width, VECTOR)
        w_ends = _weights(weights, w_rows, w_step, ends + head, mine, WORK)
        state = _absorb(state, x_body + ends, mine, w_ends, inside, outside, softcap, SPREAD, MOMENT)
    for step in range(steps):
        col = (tl.program_id(1) * steps + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (col < length)
        w = _weights(weights, w_rows, w_step, col + head, mask, WORK)
        state = _absorb(state, x_body + col.to(tl.int64) * x_step, mask, w, inside, outside, softcap, SPREAD, MOMENT)

    at = tl.load(column + row, live, -1)[:, None]
    target = tl.sum(tl.load(x_body + (at - head) * x_step, (at >= 0) & (at < width), 0.0).to(WORK), 1)
    if softcap is not None:
        target = _tanh(target * inside) * tl.load(softcap)
    _store_stats(out + tl.program_id(1) * part_stride + row, rows, live, state, target, SPREAD, MOMENT)


@triton.jit
def join_kernel(
    parts, inverse_temperature, out, part_stride, count, rows,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """One row's statistics from those of its ``count`` parts, in fp64."""
    row, part = tl.program_id(0), tl.arange(0, PARTS)
    live, plane = part < count, parts + part * part_stride + row
    peaks, totals = tl.load(plane, live, float("-inf")), tl.load(plane + rows, live, 0.0)
    peak = tl.max(peaks, 0)
    drop = tl.where(peaks == float("-inf"), 0.0, peak - peaks)
    if inverse_temperature is not None:
        drop *= tl.load(inverse_temperature + row)
    shrink = tl.exp(-drop)
    spread, mass, moment = peak, peak, peak  # stored only once replaced
    if SPREAD:
        masses = tl.load(plane + 4 * rows, live, 0.0)
        spread, mass = tl.sum(tl.load(plane + 3 * rows, live, 0.0) + masses * drop, 0), tl.sum(masses, 0)
    if MOMENT:
        moments = tl.load(plane + (3 + 2 * SPREAD) * rows, live, 0.0)
        moment = tl.sum(tl.where(shrink == 0, 0.0, shrink * moments + shrink * drop * totals), 0)
    state = (peak, tl.sum(shrink * totals, 0), spread, mass, moment)
    _store_stats(out + row, rows, row < rows, state, tl.load(parts + 2 * rows + row), SPREAD, MOMENT)


@triton.jit
def _write_gradient(
    source, destination, mask, is_target, w, per_row, softcap,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr, CHAIN: tl.constexpr,
):  # fmt: skip
    peak, inside, outside, on_exp, on_target, on_weight, on_moment = per_row
    y = tl.load(source, mask, 0.0).to(peak.dtype)
    if softcap is not None:
        tanh = _tanh(y * inside)
        y = tanh * tl.load(softcap)
    d = (y - peak) * outside
    exp = tl.exp(d)
    grad = exp * on_exp - tl.where(is_target, on_target, 0.0)
    if MOMENT:
        grad += tl.where(exp == 0, 0.0, exp * d) * on_moment
    if SPREAD:
        grad -= on_weight * w
    if CHAIN:
        grad *= (1.0 - tanh) * (1.0 + tanh)
    grad = tl.where((on_exp == 0) & (on_target == 0) & (on_weight == 0) & (on_moment == 0), 0.0, grad)
    tl.store(destination, grad, mask)


@triton.jit
def grad_kernel(
    logits, column, weights, inverse_temperature, softcap, peaks, coefficients, out,
    rows, inner, width, steps, x_outer, x_inner, x_step, w_outer, w_inner, w_step, out_outer, out_inner, out_step,
    SPREAD: tl.constexpr, MOMENT: tl.constexpr, CHAIN: tl.constexpr,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    x_body, head = _body(logits, row, inner, x_outer, x_inner, VECTOR)
    out_body, _ = _body(out, row, inner, out_outer, out_inner, VECTOR)  # aligned alike, or VECTOR would be 0
    w_rows = _offset(row, inner, w_outer, w_inner)[:, None]
    inside, outside = _scales(inverse_temperature, softcap, row, live, WORK)
    at = tl.minimum(tl.maximum(tl.load(column + row, live, -1), -1), width).to(tl.int32)[:, None] - head

    plane = coefficients + row
    on_exp = tl.load(plane, live, 0.0)[:, None]
    plane += rows
    on_target = tl.load(plane, live, 0.0)[:, None]
    plane += rows
    on_weight = tl.load(plane, live, 0.0)[:, None]
    on_moment = tl.load(plane + rows, live, 0.0)[:, None]
    peak = tl.load(peaks + row, live, 0.0)[:, None]
    per_row = (peak, inside[:, None], outside[:, None], on_exp, on_target, on_weight, on_moment)

    length = width
    if VECTOR != 0:
        length = (width - head) // VECTOR * VECTOR
        ends, mine = _ends(head, length, width, VECTOR)
        w_ends = _weights(weights, w_rows, w_step, ends + head, mine, WORK)
        _write_gradient(
            x_body + ends, out_body + ends, mine, ends == at, w_ends, per_row, softcap,
            SPREAD, MOMENT, CHAIN,
        )  # fmt: skip
    for step in range(steps):
        col = (tl.program_id(1) * steps + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (col < length)
        w = _weights(weights, w_rows, w_step, col + head, mask, WORK)
        _write_gradient(
            x_body + col.to(tl.int64) * x_step, out_body + col.to(tl.int64) * out_step, mask, col == at, w, per_row,
            softcap, SPREAD, MOMENT, CHAIN,
        )  # fmt: skip
