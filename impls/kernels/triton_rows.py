"""The Triton kernels that pass over the logits, once each.

``interface.py`` has the arithmetic, and ``triton_blocks.py`` the way in which a program walks along its rows.

KIND is a kernel's compiled variant. "plain" has no option, and "entropy", "softcap" and "smoothing" are compiled with
that one alone, which lets them keep up with a GPU's memory. Under "general" each option is a branch that all threads
take alike, so a new option adds no specialisation, and costs the other kinds nothing. PREDICTS adds the search for
the likeliest class to one of those other kinds.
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
from impls.kernels.triton_blocks import (
    LOG2_E,
    block_columns,
    body,
    by_lane,
    ends,
    is_on,
    origin,
    rise,
    row_offset,
    tanh,
)
from impls.kernels.triton_packing import pack_row, unpacked
from impls.kernels.triton_tokens import is_kept, kernel, only_if, scales, store_statistics, write_header

NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def _mapping(scale, softcap, WORK: tl.constexpr, KIND: tl.constexpr):
    """Return the six values that turn logits into the softmax's exponents.

    The first three are whether there is a soft cap, the cap, and its inverse. The others are ``[ROWS, 1]``: 1 /
    temperature; the factor on a logit minus its row's maximum, which is 1 under a cap; and that times ``LOG2_E``.
    """
    cap = tl.full((), softcap, f64)
    caps, scale = is_on(cap, "softcap", KIND), scale[:, None]
    unit = tl.where(caps, 1.0, scale)
    return caps, cap.to(WORK), (1.0 / cap).to(WORK), scale.to(WORK), unit.to(WORK), (unit * LOG2_E).to(WORK)


@triton.jit
def _weighing(class_weight, weighs, soft_rows, soft_col, label_smoothing, vocab_size, WORK: tl.constexpr):
    smoothing = tl.full((), label_smoothing, f64)
    return class_weight, weighs, soft_rows, soft_col, (1.0 - smoothing).to(WORK), (smoothing / vocab_size).to(WORK)


@triton.jit
def _weights(soft_labels, weighing, col, mask, loaded):
    """Load each class's weight in the smoothing or soft-label term for a block, with 0 where it is masked."""
    class_weight, weighs, soft_rows, soft_col, rest, floor = weighing
    col, mask = tl.broadcast(col, mask)  # Triton 3.4 does not widen a load's pointers to its mask
    w = tl.where(mask, 1.0, loaded)  # from the mask alone, Triton 3.6 would share it out among the threads differently
    if weighs:
        w = tl.load(class_weight + col, mask, 0.0).to(rest.dtype)
    if soft_labels is not None:
        w *= tl.load(soft_labels + soft_rows + col.to(i64) * soft_col, mask, 0.0).to(rest.dtype) * rest + floor
    return w


@triton.jit
def _times_distance(exp, d):
    """Return ``exp * d``, which is 0 for a ``d`` of -inf. Below -2000, ``exp`` is 0 in any dtype."""
    return exp * tl.maximum(d, -2000.0)


@triton.jit
def _raise_peak(state, raised, mapping, spreads, moments):
    """Return the running softmax maximum and sums in ``state``, rescaled to the new maximum ``raised``."""
    peak, total, spread, mass, moment = state
    _, _, _, _, unit, unit_for_exp2 = mapping
    moved = rise(peak, raised)
    shrink = tl.exp2(-moved * unit_for_exp2)
    if spreads:
        spread += tl.where(mass == 0, 0.0, mass * (moved * unit))
    if moments:
        moment = shrink * moment - _times_distance(shrink, -moved * unit) * total
    return raised, total * shrink, spread, mass, moment


@triton.jit
def _first_top(values, columns, AXIS: tl.constexpr):
    """Return the largest of ``values`` along an axis, and the lowest of the ``columns`` at which it stands."""
    top = tl.max(values, AXIS, keep_dims=True)
    return top, tl.min(tl.where(values == top, columns, NO_COLUMN), AXIS, keep_dims=True)


@triton.jit
def _absorb(state, best, pointers, col, mask, skipped, mapping, soft_labels, weighing, flags, VECTOR: tl.constexpr):
    """Load one block of logits, and return the online-softmax ``state`` and ``best`` updated with it.

    ``state`` is the maximum, the sum of exponentials, two sums for smoothing and one for the entropy. ``best`` is the
    largest logit before any cap, and its first column. Each is ``[LANES, 1]``: one for each thread of a wide row, or
    for each narrow row.
    """
    caps, cap, inverse_cap, scale, unit, unit_for_exp2 = mapping
    spreads, moments, predicts = flags
    lanes: tl.constexpr = state[0].shape[0]
    loaded = tl.load(pointers, mask, 0.0).to(cap.dtype)
    top, first = best
    if predicts:
        x, columns = tl.where(mask, loaded, float("-inf")), tl.broadcast_to(col, loaded.shape)
        own, own_first = _first_top(by_lane(x, lanes, VECTOR), by_lane(columns, lanes, VECTOR), 1)
        is_better = (own > top) | ((own == top) & (own_first < first))
        top, first = tl.where(is_better, own, top), tl.where(is_better, own_first, first)
    y = loaded
    if caps:
        y = tanh(y * scale * inverse_cap) * cap
    y = by_lane(tl.where(mask & ~skipped, y, float("-inf")), lanes, VECTOR)

    raised = tl.maximum(state[0], tl.max(y, 1, keep_dims=True))
    peak, total, spread, mass, moment = _raise_peak(state, raised, mapping, spreads, moments)
    below = y - origin(peak)
    exp = tl.exp2(below * unit_for_exp2)
    if spreads:
        w = by_lane(_weights(soft_labels, weighing, col, mask, loaded), lanes, VECTOR)
        spread -= tl.sum(tl.where(w == 0, 0.0, w * (below * unit)), 1, keep_dims=True)
        mass += tl.sum(w, 1, keep_dims=True)
    if moments:
        moment -= tl.sum(_times_distance(exp, below * unit), 1, keep_dims=True)
    return (peak, total + tl.sum(exp, 1, keep_dims=True), spread, mass, moment), (top, first)


@triton.jit
def _join_lanes(state, mapping, flags):
    """Merge the per-thread softmax maximum and sums in ``state``, each ``[LANES, 1]``, into the row's, ``[1, 1]``."""
    spreads, moments, _ = flags
    peak = tl.max(state[0], 0, keep_dims=True)
    _, total, spread, mass, moment = _raise_peak(state, peak, mapping, spreads, moments)
    return (
        peak,
        tl.sum(total, 0, keep_dims=True),
        tl.sum(spread, 0, keep_dims=True),
        tl.sum(mass, 0, keep_dims=True),
        tl.sum(moment, 0, keep_dims=True),
    )


@triton.jit
def _left_out(ids, live, taken, count, vocab_start, col, stop):
    """Mark the columns of a block that are among each row's ``count`` sorted class ids, which start at ``ids``.

    ``taken``, ``[ROWS, 1]``, counts the ids that earlier blocks have passed, and is returned for the next block. So a
    row's ids are each compared with one block, and not with all. ``stop`` is the column after this block's last.
    """
    marked = tl.zeros([live.shape[0], col.shape[1]], tl.int1)
    upcoming = tl.load(ids + taken, live & (taken < count), 2**62) - vocab_start
    while tl.min(upcoming) < stop:
        is_due = upcoming < stop
        if tl.max(upcoming) >= 0:  # or it is another shard's
            marked |= col == tl.where(is_due & (upcoming >= 0), upcoming, -1).to(i32)
        taken += is_due.to(i32)
        upcoming = tl.load(ids + taken, live & (taken < count), 2**62) - vocab_start
    return marked, taken


@kernel
def statistics_kernel(
    logits, soft_labels, class_weight, left_out, target, token_temperature, constants, token_checksum, header, out,
    codes, code_grid, codes_inner: i64, reach: f64, predicts: i32,
    tokens: i64, inner: i64, width: i32, blocks: i32, shard_width: i64, left_out_count: i32,
    x_outer: i64, x_inner: i64, x_col: i64, soft_outer: i64, soft_inner: i64, soft_col: i64,
    ignores: i32, ignore_index: i64, vocab_start: i64, vocab_size: i64, per_token: i32, temperature: f64, softcap: f64,
    label_smoothing: f64, spreads: i32, weighs: i32, with_entropy: i32, with_softmax: i32,
    of_settings: i64, of_shape: i64, constant_count: i64, has_token_checksum: i32,
    KIND: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, STAGES: tl.constexpr, PREDICTS: tl.constexpr,
):  # fmt: skip
    """Write each token's maximum, sum of exponentials, target logit and any further sums into ``out``.

    Program 0 takes no tokens. If ``shard_width >= 0``, it writes this rank's ``header``. With ``codes``, a row is not
    split, and its program then packs it, from the cache.
    """
    tile = tl.program_id(0).to(i64) - 1
    if tile < 0:
        if (tl.program_id(1) == 0) & (shard_width >= 0):
            write_header(
                header, vocab_start, shard_width, target, tokens, ignores, ignore_index, token_temperature, per_token,
                with_softmax, (of_settings, of_shape, constants, constant_count, token_checksum, has_token_checksum),
            )  # fmt: skip
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    live = row < tokens
    ids = tl.load(target + row, live, 0)
    reads = (live & is_kept(ids, ignores * (1 - with_softmax), ignore_index))[:, None]
    x_body, head = body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    mapping = _mapping(scales(row, live, token_temperature, per_token, temperature), softcap, WORK, KIND)
    soft_rows = row_offset(row, inner, soft_outer, soft_inner)[:, None]
    weighs = is_on(weighs, "class weights", KIND)
    weighing = _weighing(class_weight, weighs, soft_rows, soft_col, label_smoothing, vocab_size, WORK)
    predicts = is_on(predicts, "predictions", KIND) | PREDICTS
    flags = (is_on(spreads, "smoothing", KIND), is_on(with_entropy, "entropy", KIND), predicts)
    skipped, taken = tl.zeros([1, 1], tl.int1), tl.zeros([ROWS, 1], i32)
    if left_out is not None:
        left_out += row[:, None] * left_out_count

    zeros = tl.zeros([LANES, 1], WORK)
    state = (tl.full([LANES, 1], float("-inf"), WORK), zeros, zeros, zeros, zeros)
    best = (state[0], tl.full([LANES, 1], NO_COLUMN, i32))
    length, stride = width, x_col
    if VECTOR != 0:
        length, stride = (width - head) // VECTOR * VECTOR, 1
        end, mine = ends(head, length, width, LANES)
        skipped_end = skipped
        if left_out is not None:
            skipped_end, _ = _left_out(left_out, reads, taken, left_out_count, vocab_start, end + head, width)
        state, best = _absorb(
            state, best, x_body + end, end + head, reads & mine, skipped_end, mapping, soft_labels, weighing, flags,
            VECTOR,
        )  # fmt: skip
    for block in tl.range(tl.where(tl.max(reads.to(i32)) != 0, blocks, 0), num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        pointers, mask, skipped_here = x_body + col.to(i64) * stride, reads & (col < length), skipped
        if left_out is not None:
            stop = (tl.program_id(1) * blocks + block + 1) * BLOCK + head
            skipped_here, taken = _left_out(left_out, reads, taken, left_out_count, vocab_start, col + head, stop)
        state, best = _absorb(
            state, best, pointers, col + head, mask, skipped_here, mapping, soft_labels, weighing, flags, VECTOR
        )
    if LANES != ROWS:
        peak, total, spread, mass, moment = _join_lanes(state, mapping, flags)
    else:
        peak, total, spread, mass, moment = state
    top, likeliest = peak, tl.zeros(peak.shape, f64)
    if predicts:
        top, first = best
        if LANES != ROWS:
            top, first = _first_top(top, first, 0)
        likeliest = tl.where(first < width, (first + vocab_start).to(f64), float("inf"))

    column = (ids - vocab_start)[:, None]
    is_here = reads & (column >= 0) & (column < tl.where(tl.program_id(1) == 0, width, 0))
    at_target = tl.load(x_body + (column - head) * stride, is_here, 0.0).to(WORK)
    caps, cap, inverse_cap, scale, _unit, _unit_for_exp2 = mapping
    if caps:
        at_target = tanh(at_target * scale * inverse_cap) * cap
    statistics = out + (tl.program_id(1).to(i64) * tokens + row[:, None]) * at.STATISTICS
    at_target = tl.where(is_here, at_target, 0.0)
    store_statistics(statistics, live[:, None], (peak, total, at_target, spread, mass, moment, top, likeliest))
    if codes is not None:
        code_body, _ = body(codes, tile, row, inner, 0, codes_inner, VECTOR)
        span = tl.full((), reach, f64) / scale.to(f64)
        pack_row(
            x_body, code_body, code_grid + 2 * row[:, None], reads, top, span, caps, (length, width, blocks), BLOCK,
            LANES, VECTOR, STAGES,
        )  # fmt: skip


@triton.jit
def _coefficients(results, row, live, upstream, WORK: tl.constexpr):
    """Compute the four coefficients of each row's gradient, each ``[ROWS, 1]``.

    dlogits = exp(d) * (on_exp + on_moment * d) - on_target * [target] - on_weight * w
    """
    grad_loss, loss_stride, grad_entropy, entropy_stride, factor, has_loss, has_entropy, has_factor = upstream
    multiplier = tl.load(factor, has_factor != 0, 1.0)
    scale, inverse_sum = (
        tl.load(results + at.SCALE, live, 0.0) * multiplier,
        tl.load(results + at.INVERSE_SUM, live, 0.0),
    )
    on_loss = scale * tl.load(grad_loss + row * loss_stride, only_if(has_loss, live), 0.0).to(f64)
    on_entropy = scale * tl.load(grad_entropy + row * entropy_stride, only_if(has_entropy, live), 0.0).to(f64)
    on_p = on_loss * tl.load(results + at.ON_SOFTMAX, live, 0.0) - on_entropy * tl.load(results + at.DEPTH, live, 0.0)
    has_gradient = only_if(has_loss, only_if(multiplier, tl.load(results + at.KEPT, live, 0.0) != 0))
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
    peak, column, row_origin, step = per_row
    on_exp, on_moment, on_target, on_weight = coefficients
    caps, cap, inverse_cap, scale, unit, unit_for_exp2 = mapping
    spreads, moments, chains = flags
    busy = (on_exp != 0) | (on_moment != 0) | (on_target != 0) | (on_weight != 0)  # or zeros, whatever its logits
    loaded = tl.load(source, mask & busy, 0).to(peak.dtype)
    if source.dtype.element_ty.is_int():
        loaded = unpacked(loaded, row_origin, step)
    y, capped = loaded, loaded
    if caps:
        capped = tanh(y * scale * inverse_cap)
        y = capped * cap
    below = y - peak
    exp = tl.exp2(below * unit_for_exp2)
    grad = exp * on_exp - tl.where(col == column, on_target, 0.0)
    if moments:
        grad += _times_distance(exp, below * unit) * on_moment
    if spreads:
        grad -= on_weight * _weights(soft_labels, weighing, col, mask, loaded)
    if caps:
        grad *= tl.where(chains, (1.0 - capped) * (1.0 + capped), 1.0)
    tl.store(destination, tl.where(busy, grad, 0.0), mask)


@kernel
def gradient_kernel(
    logits, grad, soft_labels, class_weight, results, grad_loss, grad_entropy, factor, code_grid, vocab_start: i64,
    tokens: i64, inner: i64, width: i32, blocks: i32, x_outer: i64, x_inner: i64, x_col: i64,
    grad_outer: i64, grad_inner: i64, grad_col: i64, soft_outer: i64, soft_inner: i64, soft_col: i64,
    loss_stride: i64, entropy_stride: i64, has_loss: i32, has_entropy: i32, has_factor: i32,
    vocab_size: i64, softcap: f64, label_smoothing: f64, spreads: i32, weighs: i32,
    KIND: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write the logits' gradient, or without ``has_loss`` their softmax, in one pass over each row."""
    tile = tl.program_id(0).to(i64)
    row = tile * ROWS + tl.arange(0, ROWS)
    live, own = row < tokens, results + row * at.RESULTS
    x_body, head = body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    grad_body, _ = body(grad, tile, row, inner, grad_outer, grad_inner, VECTOR)  # aligned alike, or VECTOR would be 0
    column = tl.load(own + at.TARGET_ID, live, -1.0) - vocab_start.to(f64)
    column = tl.minimum(tl.maximum(column, -1.0), width.to(f64)).to(i32)
    peak = tl.load(own + at.ROW_PEAK, live, 0.0).to(WORK)
    row_origin, step = peak, peak
    if code_grid is not None:
        row_origin, step = tl.load(code_grid + 2 * row, live, 0.0), tl.load(code_grid + 2 * row + 1, live, 0.0)
    per_row = (peak[:, None], column[:, None], row_origin[:, None], step[:, None])
    upstream = (grad_loss, loss_stride, grad_entropy, entropy_stride, factor, has_loss, has_entropy, has_factor)
    coefficients = _coefficients(own, row, live, upstream, WORK)
    mapping = _mapping(tl.load(own + at.SCALE, live, 1.0), softcap, WORK, KIND)
    soft_rows = row_offset(row, inner, soft_outer, soft_inner)[:, None]
    weighs = is_on(weighs, "class weights", KIND)
    weighing = _weighing(class_weight, weighs, soft_rows, soft_col, label_smoothing, vocab_size, WORK)
    flags = (is_on(spreads * has_loss, "smoothing", KIND), is_on(has_entropy, "entropy", KIND), has_loss != 0)

    length, x_stride, grad_stride = width, x_col, grad_col
    if VECTOR != 0:
        length, x_stride, grad_stride = (width - head) // VECTOR * VECTOR, 1, 1
        end, mine = ends(head, length, width, LANES)
        _write_gradient(
            x_body + end, grad_body + end, end + head, mine, per_row, coefficients, mapping, soft_labels, weighing,
            flags,
        )  # fmt: skip
    for block in tl.range(blocks, num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        _write_gradient(
            x_body + col.to(i64) * x_stride, grad_body + col.to(i64) * grad_stride, col + head,
            live[:, None] & (col < length), per_row, coefficients, mapping, soft_labels, weighing, flags,
        )  # fmt: skip
