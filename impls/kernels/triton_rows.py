"""The Triton kernels that pass over the logits, once each. ``interface.py`` has the arithmetic.

A program takes ROWS rows and walks ``steps`` blocks of BLOCK columns along them. The grid's second axis
splits the rows' length, which keeps a GPU busy when there are few tokens.

A VECTOR other than 0 is the number of elements in 16 bytes, and comes with one contiguous row to a program.
The row's body, from its first aligned address on, is then read in whole vectors whatever its width, and the
few columns before and after the body are taken together as one small block.

An option that changes the work on each element is a branch that all threads take alike. PLAIN says that none is
on, and compiles them all away. So a new option adds no specialisation, and costs a plain call nothing.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language import float64 as f64
from triton.language import int32 as i32
from triton.language import int64 as i64

from impls.kernels import interface as at
from impls.kernels.triton_tokens import is_kept, kernel, only_if, scales, store_statistics, write_header


@triton.jit
def _offset(row, inner, outer_stride, inner_stride):
    return (row // inner) * outer_stride + (row % inner) * inner_stride


@triton.jit
def _body(base, tile, row, inner, outer_stride, inner_stride, VECTOR: tl.constexpr):
    """Pointers to the rows' bodies, and the number of columns before them."""
    if VECTOR == 0:
        pointers = (base + _offset(row, inner, outer_stride, inner_stride))[:, None]
        head = 0
    else:
        offset = _offset(tile, inner, outer_stride, inner_stride)
        aligned = (offset + VECTOR - 1) // VECTOR * VECTOR
        pointers = base + aligned
        head = (aligned - offset).to(i32)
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
def _mapping(scale, softcap, WORK: tl.constexpr, PLAIN: tl.constexpr):
    """Whether there is a soft cap, the cap and its inverse, and for each row the factors on x and on distances."""
    cap = tl.full((), softcap, f64)
    caps, scale = (cap > 0) & (not PLAIN), scale.to(WORK)[:, None]
    return caps, cap.to(WORK), (1.0 / cap).to(WORK), scale, tl.where(caps, 1.0, scale)


@triton.jit
def _weighing(class_weight, weighs, soft_rows, soft_step, label_smoothing, vocab_size, WORK: tl.constexpr):
    smoothing = tl.full((), label_smoothing, f64)
    return class_weight, weighs, soft_rows, soft_step, (1.0 - smoothing).to(WORK), (smoothing / vocab_size).to(WORK)


@triton.jit
def _weights(soft_labels, weighing, col, mask):
    """A block of w, and 0 where it is masked."""
    class_weight, weighs, soft_rows, soft_step, rest, floor = weighing
    col, mask = tl.broadcast(col, mask)  # Triton 3.4 does not widen a load's pointers to its mask
    w = mask.to(rest.dtype)
    if weighs != 0:
        w = tl.load(class_weight + col, mask, 0.0).to(rest.dtype)
    if soft_labels is not None:
        w *= tl.load(soft_labels + soft_rows + col.to(i64) * soft_step, mask, 0.0).to(rest.dtype) * rest + floor
    return w


@triton.jit
def _absorb(state, pointers, col, mask, mapping, soft_labels, weighing, spreads, moments):
    """The running statistics after one more block."""
    peak, total, spread, mass, moment = state
    caps, cap, inverse_cap, scale, unit = mapping
    y = tl.load(pointers, mask, 0.0).to(peak.dtype)
    if caps:
        y = _tanh(y * scale * inverse_cap) * cap
    y = tl.where(mask, y, float("-inf"))

    # While a row has shown only -inf, measure from 0: -inf minus -inf would be NaN.
    raised = tl.maximum(peak, tl.max(y, 1, keep_dims=True))
    origin = tl.where(raised == float("-inf"), 0.0, raised)
    rise = tl.where(peak == float("-inf"), 0.0, (origin - peak) * unit)
    shrink = tl.exp(-rise)
    d = (y - origin) * unit
    exp = tl.exp(d)
    if spreads:
        w = _weights(soft_labels, weighing, col, mask)
        spread += mass * rise - tl.sum(tl.where(w == 0, 0.0, w * d), 1, keep_dims=True)
        mass += tl.sum(w, 1, keep_dims=True)
    if moments:
        moment = tl.where(shrink == 0, 0.0, shrink * moment + (shrink * rise) * total)
        moment -= tl.sum(tl.where(exp == 0, 0.0, exp * d), 1, keep_dims=True)
    return raised, total * shrink + tl.sum(exp, 1, keep_dims=True), spread, mass, moment


@kernel
def statistics_kernel(
    logits, soft_labels, class_weight, target, token_temperature, header, out,
    tokens: i64, inner: i64, width: i32, steps: i32, count: i32, shard_width: i64,
    x_outer: i64, x_inner: i64, x_step: i64, soft_outer: i64, soft_inner: i64, soft_step: i64,
    ignores: i32, ignore_index: i64, vocab_start: i64, vocab_size: i64, per_token: i32, temperature: f64, softcap: f64,
    label_smoothing: f64, spreads: i32, weighs: i32, with_entropy: i32, with_softmax: i32,
    PLAIN: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """The first program has no rows. It writes the header, if there is a ``shard_width``."""
    tile = tl.program_id(0).to(i64) - 1
    if tile < 0:
        if (tl.program_id(1) == 0) & (shard_width >= 0):
            write_header(
                header, vocab_start, shard_width, target, tokens, ignores, ignore_index, token_temperature, per_token,
                with_softmax,
            )  # fmt: skip
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    live = row < tokens
    ids = tl.load(target + row, live, 0)
    reads = (live & is_kept(ids, ignores * (1 - with_softmax), ignore_index))[:, None]
    x_body, head = _body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    mapping = _mapping(scales(row, live, token_temperature, per_token, temperature), softcap, WORK, PLAIN)
    soft_rows = _offset(row, inner, soft_outer, soft_inner)[:, None]
    weighing = _weighing(class_weight, weighs, soft_rows, soft_step, label_smoothing, vocab_size, WORK)
    spreading, moments = (spreads != 0) & (not PLAIN), (with_entropy != 0) & (not PLAIN)

    zeros = tl.zeros([ROWS, 1], WORK)
    state = (tl.full([ROWS, 1], float("-inf"), WORK), zeros, zeros, zeros, zeros)
    length, stride = width, x_step
    if VECTOR != 0:
        length, stride = (width - head) // VECTOR * VECTOR, 1
        ends, mine = _ends(head, length, width, VECTOR)
        state = _absorb(
            state, x_body + ends, ends + head, reads & mine, mapping, soft_labels, weighing, spreading, moments
        )
    for step in range(tl.where(tl.max(reads.to(i32)) != 0, steps, 0)):
        col = (tl.program_id(1) * steps + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        pointers, mask = x_body + col.to(i64) * stride, reads & (col < length)
        state = _absorb(state, pointers, col + head, mask, mapping, soft_labels, weighing, spreading, moments)

    column = (ids - vocab_start)[:, None]
    is_here = reads & (column >= 0) & (column < tl.where(tl.program_id(1) == 0, width, 0))
    at_target = tl.load(x_body + (column - head) * stride, is_here, 0.0).to(WORK)
    caps, cap, inverse_cap, scale, _ = mapping
    if caps:
        at_target = _tanh(at_target * scale * inverse_cap) * cap
    peak, total, spread, mass, moment = state
    statistics = out + (tl.program_id(1).to(i64) * tokens + row[:, None]) * count
    store_statistics(
        statistics, live[:, None], count, peak, total, tl.where(is_here, at_target, 0.0), spread, mass, moment
    )


@triton.jit
def _coefficients(results, row, live, upstream, WORK: tl.constexpr):
    """For ``exp(d) * (on_exp + on_moment * d) - on_target * [target] - on_weight * w``, each ``[ROWS, 1]``."""
    to_loss, loss_step, to_entropy, entropy_step, factor, has_loss, has_entropy, has_factor = upstream
    times = tl.load(factor, has_factor != 0, 1.0)
    scale, inverse_sum = tl.load(results + at.SCALE, live, 0.0) * times, tl.load(results + at.INVERSE_SUM, live, 0.0)
    on_loss = scale * tl.load(to_loss + row * loss_step, only_if(has_loss, live), 0.0).to(f64)
    on_entropy = scale * tl.load(to_entropy + row * entropy_step, only_if(has_entropy, live), 0.0).to(f64)
    on_p = on_loss * tl.load(results + at.ON_SOFTMAX, live, 0.0) - on_entropy * tl.load(results + at.DEPTH, live, 0.0)
    has_gradient = only_if(has_loss, only_if(times, tl.load(results + at.KEPT, live, 0.0) != 0))
    on_exp = tl.where(has_loss != 0, tl.where(has_gradient, on_p * inverse_sum, 0.0), inverse_sum)
    on_moment = tl.where(has_gradient, -on_entropy * inverse_sum, 0.0)
    on_target = tl.where(has_gradient, on_loss * tl.load(results + at.ON_TARGET, live, 0.0), 0.0)
    on_weight = tl.where(has_gradient, on_loss * tl.load(results + at.ON_WEIGHT, live, 0.0), 0.0)
    return (
        on_exp.to(WORK)[:, None],
        on_moment.to(WORK)[:, None],
        on_target.to(WORK)[:, None],
        on_weight.to(WORK)[:, None],
    )


@triton.jit
def _write_gradient(source, destination, col, mask, per_row, coefficients, mapping, soft_labels, weighing, flags):
    peak, column = per_row
    on_exp, on_moment, on_target, on_weight = coefficients
    caps, cap, inverse_cap, scale, unit = mapping
    spreads, moments, chains = flags
    busy = (on_exp != 0) | (on_moment != 0) | (on_target != 0) | (on_weight != 0)  # or zeros, whatever its logits
    y = tl.load(source, mask & busy, 0.0).to(peak.dtype)
    tanh = y
    if caps:
        tanh = _tanh(y * scale * inverse_cap)
        y = tanh * cap
    d = (y - peak) * unit
    exp = tl.exp(d)
    grad = exp * on_exp - tl.where(col == column, on_target, 0.0)
    if moments:
        grad += tl.where(exp == 0, 0.0, exp * d) * on_moment
    if spreads:
        grad -= on_weight * _weights(soft_labels, weighing, col, mask)
    if caps & chains:
        grad *= (1.0 - tanh) * (1.0 + tanh)
    tl.store(destination, tl.where(busy, grad, 0.0), mask)


@kernel
def gradient_kernel(
    logits, grad, soft_labels, class_weight, results, to_loss, to_entropy, factor,
    tokens: i64, inner: i64, width: i32, steps: i32, x_outer: i64, x_inner: i64, x_step: i64,
    grad_outer: i64, grad_inner: i64, grad_step: i64, soft_outer: i64, soft_inner: i64, soft_step: i64,
    loss_step: i64, entropy_step: i64, has_loss: i32, has_entropy: i32, has_factor: i32,
    vocab_size: i64, softcap: f64, label_smoothing: f64, spreads: i32, weighs: i32,
    PLAIN: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(i64)
    row = tile * ROWS + tl.arange(0, ROWS)
    live, own = row < tokens, results + row * at.RESULTS
    x_body, head = _body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    grad_body, _ = _body(grad, tile, row, inner, grad_outer, grad_inner, VECTOR)  # aligned alike, or VECTOR would be 0
    column = tl.minimum(tl.maximum(tl.load(own + at.COLUMN, live, -1.0), -1.0), width.to(f64)).to(i32)
    per_row = (tl.load(own + at.ROW_PEAK, live, 0.0).to(WORK)[:, None], column[:, None])
    upstream = (to_loss, loss_step, to_entropy, entropy_step, factor, has_loss, has_entropy, has_factor)
    coefficients = _coefficients(own, row, live, upstream, WORK)
    mapping = _mapping(tl.load(own + at.SCALE, live, 1.0), softcap, WORK, PLAIN)
    soft_rows = _offset(row, inner, soft_outer, soft_inner)[:, None]
    weighing = _weighing(class_weight, weighs, soft_rows, soft_step, label_smoothing, vocab_size, WORK)
    flags = ((spreads != 0) & (has_loss != 0) & (not PLAIN), (has_entropy != 0) & (not PLAIN), has_loss != 0)

    length, x_stride, grad_stride = width, x_step, grad_step
    if VECTOR != 0:
        length, x_stride, grad_stride = (width - head) // VECTOR * VECTOR, 1, 1
        ends, mine = _ends(head, length, width, VECTOR)
        _write_gradient(
            x_body + ends, grad_body + ends, ends + head, mine, per_row, coefficients, mapping, soft_labels, weighing,
            flags,
        )  # fmt: skip
    for step in range(steps):
        col = (tl.program_id(1) * steps + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        _write_gradient(
            x_body + col.to(i64) * x_stride, grad_body + col.to(i64) * grad_stride, col + head,
            live[:, None] & (col < length), per_row, coefficients, mapping, soft_labels, weighing, flags,
        )  # fmt: skip
