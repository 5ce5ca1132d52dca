"""The Triton distillation kernels. ``pair_interface.py`` has the arithmetic, and ``triton_blocks.py`` the row loop.

The parts of a row that was split are merged in fp64, as the ranks' are.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language import float64 as f64
from triton.language import int32 as i32
from triton.language import int64 as i64

from impls.kernels import interface
from impls.kernels import pair_interface as at
from impls.kernels.triton_blocks import LOG2_E, block_columns, body, by_lane, ends, exp2, is_on, log, origin, rise, tanh
from impls.kernels.triton_tokens import check_headers, is_kept, kernel, only_if, scales


@triton.jit
def _excess_over_square(x):
    return ((((x * (1 / 5040) + 1 / 720) * x + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5


@triton.jit
def _excess(x):
    """Return ``exp(x) - 1 - x`` by its Taylor series, which is accurate only for ``x`` near 0."""
    return x * x * _excess_over_square(x)


@triton.jit
def _near(x, WORK: tl.constexpr):
    """Return whether ``abs(x)`` is small enough for the Taylor series of ``exp(x) - 1 - x``.

    It is always false in fp64, since the series is only as exact as fp32.
    """
    return tl.abs(x) < (at.NEAR if tl.float32 == WORK else 0.0)


@triton.jit
def _capping(scale, softcap, WORK: tl.constexpr, KIND: tl.constexpr):
    """Return the tuple (whether there is a soft cap, cap, 1 / cap, ``scale``), and a factor shaped as ``scale``.

    ``scale`` is 1 / temperature. The factor multiplies a logit minus its row's maximum: it is ``scale``, or 1 with a
    cap, since capped logits are scaled already.
    """
    cap = tl.full((), softcap, f64)
    caps = is_on(cap, "softcap", KIND)
    return (caps, cap.to(WORK), (1.0 / cap).to(WORK), scale.to(WORK)), tl.where(caps, 1.0, scale)


@triton.jit
def _capped(pointers, mask, fill, capping):
    """Load a block of logits and apply any soft cap. Return it, with ``fill`` where it is masked, and the tanh."""
    caps, cap, inverse_cap, scale = capping
    y = tl.load(pointers, mask, fill).to(cap.dtype)
    squashed = y
    if caps:
        squashed = tanh(y * scale * inverse_cap)
        y = tl.where(mask, squashed * cap, fill)
    return y, squashed


@triton.jit
def _store_statistics(out, live, peak_a, peak_b, sum_a, sum_b, cross):
    tl.store(out + at.PEAK_A, peak_a, live)
    tl.store(out + at.PEAK_B, peak_b, live)
    tl.store(out + at.SUM_A, sum_a, live)
    tl.store(out + at.SUM_B, sum_b, live)
    tl.store(out + at.CROSS, cross, live)


@triton.jit
def _cross_of_underflow(a, gap):
    """Return ``exp(a) * gap`` for an ``a`` whose exponential is 0 in the working dtype."""
    return tl.where((gap == float("-inf")) & (a > at.NO_MASS), gap, 0.0)


@triton.jit
def _raise_peaks(state, raised_a, raised_b, factors):
    """Return the running softmax sums in ``state``, rescaled to the new maxima ``raised_a`` and ``raised_b``.

    ``state`` is both models' maxima and sums of exponentials, and the cross and excess sums of ``pair_interface.py``.
    """
    peak_a, peak_b, sum_a, sum_b, cross, excess = state
    scale, scale_for_exp2, own = factors
    rise_a, rise_b = rise(peak_a, raised_a), rise(peak_b, raised_b)
    shrink = exp2(-rise_a * scale_for_exp2)
    sum_a, sum_b = sum_a * shrink, sum_b * tl.exp2(-rise_b * scale_for_exp2)
    # Every gap grows by the same shift. While that is small, the new excess follows from the old without cancelling.
    has_mass = sum_a != 0
    shift = tl.where(has_mass, (own * rise_a - rise_b) * scale, 1.0)
    cross = tl.where(has_mass, cross * shrink, _cross_of_underflow(-rise_a * scale, cross))
    excess, curve = excess * shrink, _excess(shift)
    excess += (shift + curve) * (excess + cross) + curve * sum_a
    cross += shift * sum_a
    is_exact = _near(shift, shift.dtype) & (excess < float("inf"))
    return raised_a, raised_b, sum_a, sum_b, cross, tl.where(is_exact, excess, sum_b - sum_a - cross)


@triton.jit
def _absorb(state, pointers_a, pointers_b, mask, factors, capping, VECTOR: tl.constexpr):
    """Load one block of both models' logits, and return the online-softmax ``state`` updated with it.

    ``state`` is both models' maxima and sums of exponentials, and the cross and excess sums of ``pair_interface.py``.
    Each is ``[LANES, 1]``: one for each thread of a wide row, or for each narrow row.
    """
    scale, scale_for_exp2, own = factors
    lanes: tl.constexpr = state[0].shape[0]
    a = by_lane(_capped(pointers_a, mask, float("-inf"), capping)[0], lanes, VECTOR)
    b = by_lane(_capped(pointers_b, mask, float("-inf"), capping)[0], lanes, VECTOR)
    raised_a = tl.maximum(state[0], tl.max(a, 1, keep_dims=True))
    raised_b = tl.maximum(state[1], tl.max(b, 1, keep_dims=True))
    peak_a, peak_b, sum_a, sum_b, cross, excess = _raise_peaks(state, raised_a, raised_b, factors)

    a, b = a - origin(peak_a), b - origin(peak_b)
    exp_a, exp_b = exp2(a * scale_for_exp2), tl.exp2(b * scale_for_exp2)
    gap = (b - own * a) * scale
    crosses = tl.where(exp_a == 0, _cross_of_underflow(a * scale, gap), exp_a * gap)
    excesses = tl.where(_near(gap, gap.dtype), crosses * gap * _excess_over_square(gap), exp_b - exp_a - crosses)
    return (
        peak_a,
        peak_b,
        sum_a + tl.sum(exp_a, 1, keep_dims=True),
        sum_b + tl.sum(exp_b, 1, keep_dims=True),
        cross + tl.sum(crosses, 1, keep_dims=True),
        excess + tl.sum(excesses, 1, keep_dims=True),
    )


@triton.jit
def _join_lanes(state, factors):
    """Merge the per-thread softmax maxima and sums in ``state``, each ``[LANES, 1]``, into the row's, ``[1, 1]``."""
    peak_a, peak_b = tl.max(state[0], 0, keep_dims=True), tl.max(state[1], 0, keep_dims=True)
    _, _, sum_a, sum_b, cross, excess = _raise_peaks(state, peak_a, peak_b, factors)
    return (
        peak_a,
        peak_b,
        tl.sum(sum_a, 0, keep_dims=True),
        tl.sum(sum_b, 0, keep_dims=True),
        tl.sum(cross, 0, keep_dims=True),
        tl.sum(excess, 0, keep_dims=True),
    )


@kernel
def pair_statistics_kernel(
    logits, other, target, token_temperature, out, tokens: i64, inner: i64, width: i32, blocks: i32,
    x_outer: i64, x_inner: i64, x_col: i64, other_outer: i64, other_inner: i64, other_col: i64,
    ignores: i32, ignore_index: i64, per_token: i32, temperature: f64, softcap: f64, divergence: i32,
    KIND: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write each token's softmax maxima and sums for both models, over this shard's columns, into ``out``.

    ``logits`` are of the model whose probabilities weight the divergence, and ``other`` of the other model.
    """
    tile = tl.program_id(0).to(i64)
    row = tile * ROWS + tl.arange(0, ROWS)
    live = row < tokens
    reads = (live & is_kept(tl.load(target + row, live, 0), ignores, ignore_index))[:, None]
    scale, has_own = scales(row, live, token_temperature, per_token, temperature), divergence != at.SOFT_CROSS_ENTROPY
    capping, unit = _capping(scale[:, None], softcap, WORK, KIND)
    factors = (unit.to(WORK), (unit * LOG2_E).to(WORK), has_own.to(WORK))
    body_a, head = body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    body_b, _ = body(other, tile, row, inner, other_outer, other_inner, VECTOR)  # aligned alike, or VECTOR would be 0

    lowest, zeros = tl.full([LANES, 1], float("-inf"), WORK), tl.zeros([LANES, 1], WORK)
    state = (lowest, lowest, zeros, zeros, zeros, zeros)
    length, stride_a, stride_b = width, x_col, other_col
    if VECTOR != 0:
        length, stride_a, stride_b = (width - head) // VECTOR * VECTOR, 1, 1
        end, mine = ends(head, length, width, LANES)
        state = _absorb(state, body_a + end, body_b + end, reads & mine, factors, capping, VECTOR)
    for block in tl.range(tl.where(tl.max(reads.to(i32)) != 0, blocks, 0), num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        pointers_a, pointers_b = body_a + col.to(i64) * stride_a, body_b + col.to(i64) * stride_b
        state = _absorb(state, pointers_a, pointers_b, reads & (col < length), factors, capping, VECTOR)
    if LANES != ROWS:
        peak_a, peak_b, sum_a, sum_b, cross, excess = _join_lanes(state, factors)
    else:
        peak_a, peak_b, sum_a, sum_b, cross, excess = state

    is_close = only_if(has_own, excess < at.SMALL_EXCESS * sum_a)
    exact_sum_b = tl.where(is_close, sum_a.to(f64) + cross.to(f64) + excess.to(f64), sum_b.to(f64))
    statistics = out + (tl.program_id(1).to(i64) * tokens + row[:, None]) * at.STATISTICS
    _store_statistics(statistics, live[:, None], peak_a, peak_b, sum_a, exact_sum_b, cross)


@triton.jit
def _merge(first, stride, parts, live, scale, divergence):
    """Merge the softmax maxima and sums of ``parts`` column ranges, ``stride`` apart, into the whole row's.

    Returns both models' maxima, their sums of exponentials, and the ``CROSS`` sum of ``pair_interface.py``.
    """
    peak_a = tl.full(live.shape, float("-inf"), f64)
    peak_b = peak_a
    for index in range(parts):
        part = first + index * stride
        peak_a = tl.maximum(peak_a, tl.load(part + at.PEAK_A, live, 0.0))
        peak_b = tl.maximum(peak_b, tl.load(part + at.PEAK_B, live, 0.0))
    sum_a = tl.zeros(live.shape, f64)
    sum_b, cross = sum_a, sum_a
    for index in range(parts):
        part = first + index * stride
        own_a, own_b = tl.load(part + at.PEAK_A, live, 0.0), tl.load(part + at.PEAK_B, live, 0.0)
        drop_a = tl.where(own_a == float("-inf"), 0.0, (peak_a - own_a) * scale)
        drop_b = tl.where(own_b == float("-inf"), 0.0, (peak_b - own_b) * scale)
        shrink, mass = tl.exp(-drop_a), tl.load(part + at.SUM_A, live, 0.0)
        moved = tl.where(divergence == at.SOFT_CROSS_ENTROPY, 0.0, drop_a) - drop_b
        sum_a += shrink * mass
        sum_b += tl.exp(-drop_b) * tl.load(part + at.SUM_B, live, 0.0)
        cross += tl.where(shrink * mass == 0, 0.0, shrink * (tl.load(part + at.CROSS, live, 0.0) + mass * moved))
    return peak_a, peak_b, sum_a, sum_b, cross


@kernel
def pair_join_kernel(
    out, pieces, token_temperature, tokens: i64, parts: i32, per_token: i32, temperature: f64, softcap: f64,
    divergence: i32, TOKENS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    unit = tl.where(softcap > 0, 1.0, scales(token, live, token_temperature, per_token, temperature))
    first = pieces + token * at.STATISTICS
    peak_a, peak_b, sum_a, sum_b, cross = _merge(first, tokens.to(i64) * at.STATISTICS, parts, live, unit, divergence)
    _store_statistics(out + token * at.STATISTICS, live, peak_a, peak_b, sum_a, sum_b, cross)


@kernel
def pair_finish_kernel(
    out, is_valid, messages, target, token_temperature, tokens: i64, ranks: i32, stride: i64, ignores: i32,
    ignore_index: i64, vocab_size: i64, per_token: i32, temperature: f64, softcap: f64, divergence: i32,
    TOKENS: tl.constexpr,
):  # fmt: skip
    classes = check_headers(messages, stride, ranks, tl.full((), -1, i64), vocab_size, tl.full((), 0, i64))
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live, valid = token < tokens, classes == classes
    kept = is_kept(tl.load(target + token, live, 0), ignores, ignore_index)
    scale = scales(token, live, token_temperature, per_token, temperature)
    first = messages + interface.HEADER + token * at.STATISTICS
    unit = tl.where(softcap > 0, 1.0, scale)
    peak_a, peak_b, sum_a, sum_b, cross = _merge(first, stride.to(i64), ranks, live, unit, divergence)
    sum_a, sum_b = tl.where(valid, sum_a, float("nan")), tl.where(valid, sum_b, float("nan"))
    loss = tl.log(sum_b / tl.where(divergence == at.SOFT_CROSS_ENTROPY, 1.0, sum_a)) - cross / sum_a
    loss = tl.where(only_if(divergence - at.JSD, kept), tl.where(loss < 0, 0.0, loss), 0.0)
    if divergence == at.REVERSE_KL:
        peak_a, peak_b, sum_a, sum_b = peak_b, peak_a, sum_b, sum_a
    tl.store(is_valid, valid.to(i32))
    results = out + token * at.RESULTS
    tl.store(results + at.LOSS, tl.where(valid, loss, float("nan")), live)
    tl.store(results + at.WEIGHT, tl.where(valid, kept.to(f64), interface.INVALID), live)
    tl.store(results + at.SCALE, scale, live)
    tl.store(results + at.STUDENT_PEAK, peak_b, live)
    tl.store(results + at.TEACHER_PEAK, peak_a, live)
    tl.store(results + at.STUDENT_SUM, sum_b, live)
    tl.store(results + at.TEACHER_SUM, sum_a, live)
    tl.store(results + at.CENTRE, loss, live)


@triton.jit
def _normalisers(results, live, softcap, WORK: tl.constexpr, KIND: tl.constexpr):
    """Return the soft cap's values, and the maxima and sums that turn logits into probabilities, ``[ROWS, 1]``."""
    capping, scale = _capping(tl.load(results + at.SCALE, live, 1.0), softcap, WORK, KIND)
    sum_q, sum_p = tl.load(results + at.STUDENT_SUM, live, 1.0), tl.load(results + at.TEACHER_SUM, live, 1.0)
    return capping, (
        scale.to(WORK),
        (scale * LOG2_E).to(WORK),
        tl.load(results + at.STUDENT_PEAK, live, 0.0).to(WORK),
        tl.load(results + at.TEACHER_PEAK, live, 0.0).to(WORK),
        (1.0 / sum_q).to(WORK),
        (1.0 / sum_p).to(WORK),
        tl.log(sum_q / sum_p).to(WORK),
    )


@triton.jit
def _compare(students, teachers, mask, capping, normalisers):
    """Load a block of both models. Return their probabilities q and p, ``log(q / p)``, and the student's tanh."""
    scale, scale_for_exp2, peak_q, peak_p, inverse_q, inverse_p, offset = normalisers
    student, squashed = _capped(students, mask, 0.0, capping)
    below_q, below_p = student - peak_q, _capped(teachers, mask, 0.0, capping)[0] - peak_p
    q = tl.where(mask, exp2(below_q * scale_for_exp2) * inverse_q, 0.0)
    p = tl.where(mask, tl.exp2(below_p * scale_for_exp2) * inverse_p, 0.0)
    return q, p, (below_q - below_p) * scale - offset, squashed


@triton.jit
def _jsd(q, p, gap, beta, WORK: tl.constexpr):
    """Return each class's JSD term and ``(1 - beta) * log(q / m)``, where ``m = beta * p + (1 - beta) * q``.

    ``q`` and ``p`` are the student's and teacher's probabilities. Using ``gap = log(q / p)`` avoids cancellation.
    """
    exact = tl.full((), beta, f64)
    on_p, on_q = exact.to(WORK), (1.0 - exact).to(WORK)
    size, near = tl.abs(gap), _near(gap, WORK)
    high_weight, low_weight = tl.where(gap > 0, on_q, on_p), tl.where(gap > 0, on_p, on_q)
    decay = tl.exp2(-size * LOG2_E)
    # The log of the mixture over the likelier side, which is log(1 + x).
    x = low_weight * tl.where(near, _excess(-size) - size, decay - 1.0)
    over_high = log(high_weight + low_weight * decay, x)
    over_q, over_p = tl.where(gap > 0, over_high, over_high + size), tl.where(gap > 0, over_high + size, over_high)
    terms = on_p * tl.where(p == 0, 0.0, p * tl.where(near, _excess(over_p), -over_p))
    return terms + on_q * tl.where(q == 0, 0.0, q * tl.where(near, _excess(over_q), -over_q)), -on_q * over_q


@triton.jit
def _add_mixture(sums, students, teachers, mask, capping, normalisers, beta, VECTOR: tl.constexpr):
    """Load one block of both models' logits, and return the JSD's two running ``sums`` with it added.

    They are the loss and the term that its gradient subtracts (``CENTRE``), each ``[LANES, 1]``.
    """
    loss, centre = sums
    q, p, gap, _ = _compare(students, teachers, mask, capping, normalisers)
    terms, score = _jsd(q, p, gap, beta, q.dtype)
    loss += tl.sum(by_lane(terms, loss.shape[0], VECTOR), 1, keep_dims=True)
    centre += tl.sum(by_lane(tl.where(q == 0, 0.0, q * score), loss.shape[0], VECTOR), 1, keep_dims=True)
    return loss, centre


@kernel
def pair_mixture_kernel(
    logits, other, results, out, tokens: i64, inner: i64, width: i32, blocks: i32,
    x_outer: i64, x_inner: i64, x_col: i64, other_outer: i64, other_inner: i64, other_col: i64, beta: f64,
    softcap: f64, KIND: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write this shard's part of each token's JSD, and of the term that its gradient subtracts, into ``out``.

    ``logits`` are the student's and ``other`` the teacher's. ``results`` holds their whole-vocabulary normalisers.
    """
    tile = tl.program_id(0).to(i64)
    row = tile * ROWS + tl.arange(0, ROWS)
    live, own = (row < tokens)[:, None], (results + row * at.RESULTS)[:, None]
    reads = tl.load(own + at.WEIGHT, live, 0.0) != 0
    capping, normalisers = _normalisers(own, live, softcap, WORK, KIND)
    students, head = body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    teachers, _ = body(other, tile, row, inner, other_outer, other_inner, VECTOR)

    sums = (tl.zeros([LANES, 1], WORK), tl.zeros([LANES, 1], WORK))
    length, stride_q, stride_p = width, x_col, other_col
    if VECTOR != 0:
        length, stride_q, stride_p = (width - head) // VECTOR * VECTOR, 1, 1
        end, mine = ends(head, length, width, LANES)
        sums = _add_mixture(sums, students + end, teachers + end, reads & mine, capping, normalisers, beta, VECTOR)
    for block in tl.range(tl.where(tl.max(reads.to(i32)) != 0, blocks, 0), num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        at_q, at_p = students + col.to(i64) * stride_q, teachers + col.to(i64) * stride_p
        sums = _add_mixture(sums, at_q, at_p, reads & (col < length), capping, normalisers, beta, VECTOR)
    loss, centre = sums
    if LANES != ROWS:
        loss, centre = tl.sum(loss, 0, keep_dims=True), tl.sum(centre, 0, keep_dims=True)
    part = out + (tl.program_id(1).to(i64) * tokens + row[:, None]) * 2
    tl.store(part, loss, live)
    tl.store(part + 1, centre, live)


@triton.jit
def _write_gradient(students, teachers, destination, mask, per_row, capping, normalisers, beta, flags):
    reads, multiplier, centre = per_row
    is_reverse_kl, is_jsd = flags
    q, p, score, squashed = _compare(students, teachers, mask & reads, capping, normalisers)
    dlogits = q - p
    if is_reverse_kl | is_jsd:
        if is_jsd:
            _, score = _jsd(q, p, score, beta, q.dtype)
        dlogits = tl.where(q == 0, 0.0, q * (score - centre))
    if capping[0]:
        dlogits *= (1.0 - squashed) * (1.0 + squashed)
    tl.store(destination, dlogits * multiplier, mask)


@kernel
def pair_gradient_kernel(
    logits, other, grad, results, grad_loss, factor, tokens: i64, inner: i64, width: i32, blocks: i32,
    x_outer: i64, x_inner: i64, x_col: i64, other_outer: i64, other_inner: i64, other_col: i64,
    grad_outer: i64, grad_inner: i64, grad_col: i64, loss_stride: i64, has_factor: i32, divergence: i32, beta: f64,
    softcap: f64, KIND: tl.constexpr, WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Write the gradient of the student's ``logits``.

    KIND is "plain" for ``q - p``, or "reverse_kl" or "jsd". Under "general" the divergence and the soft cap are
    branches.
    """
    tile = tl.program_id(0).to(i64)
    row = tile * ROWS + tl.arange(0, ROWS)
    live, own = (row < tokens)[:, None], (results + row * at.RESULTS)[:, None]
    share = tl.load(own + at.WEIGHT, live, 0.0) * tl.load(factor, has_factor != 0, 1.0)
    upstream = tl.load(grad_loss + row[:, None] * loss_stride, live, 0.0).to(f64)
    multiplier = tl.where(share == 0, 0.0, share * tl.load(own + at.SCALE, live, 0.0) * upstream).to(WORK)
    per_row = (share != 0, multiplier, tl.load(own + at.CENTRE, live, 0.0).to(WORK))
    capping, normalisers = _normalisers(own, live, softcap, WORK, KIND)
    flags = (is_on(divergence == at.REVERSE_KL, "reverse_kl", KIND), is_on(divergence == at.JSD, "jsd", KIND))
    students, head = body(logits, tile, row, inner, x_outer, x_inner, VECTOR)
    teachers, _ = body(other, tile, row, inner, other_outer, other_inner, VECTOR)
    grads, _ = body(grad, tile, row, inner, grad_outer, grad_inner, VECTOR)

    length, stride_q, stride_p, grad_stride = width, x_col, other_col, grad_col
    if VECTOR != 0:
        length, stride_q, stride_p, grad_stride = (width - head) // VECTOR * VECTOR, 1, 1, 1
        end, mine = ends(head, length, width, LANES)
        _write_gradient(students + end, teachers + end, grads + end, mine, per_row, capping, normalisers, beta, flags)
    for block in tl.range(blocks, num_stages=STAGES):
        col = block_columns(block, blocks, BLOCK)
        _write_gradient(
            students + col.to(i64) * stride_q, teachers + col.to(i64) * stride_p, grads + col.to(i64) * grad_stride,
            live & (col < length), per_row, capping, normalisers, beta, flags,
        )  # fmt: skip
