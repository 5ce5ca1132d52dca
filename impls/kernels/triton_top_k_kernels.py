"""The Triton top-k distillation kernels. A program takes TOKENS tokens, and their k classes CLASSES at a time.

The lanes are joined after each loop. Triton 3.6 and older fail an assertion on a loop that reduces what it loads.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language import float64 as f64
from triton.language import int32 as i32
from triton.language import int64 as i64

from impls.kernels import checksums, headers, options
from impls.kernels import interface as at
from impls.kernels import pair_interface as pair
from impls.kernels import top_k_interface as top
from impls.kernels.triton_blocks import row_offset, tanh
from impls.kernels.triton_tokens import checksum_term, kernel, only_if, scales


@triton.jit
def own_tokens(tokens, TOKENS: tl.constexpr):
    """Return this program's tokens, ``[TOKENS, 1]``, and which of them exist."""
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return token, token < tokens


@triton.jit
def entries(token, live, first, k, CLASSES: tl.constexpr):
    """Return the offsets of a block of a ``[tokens, k]`` tensor, and which of them exist."""
    index = first + tl.arange(0, CLASSES)[None, :]
    return token * k + index, live & (index < k)


@triton.jit
def is_repeat(sorted_ids, entry, here, first_entry):
    """Return whether each entry holds the same class as the one before. Its token starts at ``first_entry``."""
    earlier = tl.load(sorted_ids + entry - 1, here & (entry > first_entry), top.PADDING)
    return (earlier != top.PADDING) & (earlier == tl.load(sorted_ids + entry, here, 0))


@kernel
def choose_kernel(
    chosen, reported, checksum, student, log_probs, ids, sorted_ids, target, token_temperature, tokens: i64, k: i32,
    inner: i64, width: i64, x_outer: i64, x_inner: i64, x_col: i64, vocab_start: i64, kind: i32, per_token: i32,
    temperature: f64, softcap: f64, TOKENS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    token, live = own_tokens(tokens, TOKENS)
    row = student + row_offset(token, inner, x_outer, x_inner)
    cap, scale = tl.full((), softcap, f64), scales(token, live, token_temperature, per_token, temperature)
    lowest, highest = tl.zeros([TOKENS, CLASSES], i64), tl.zeros([TOKENS, CLASSES], i64)
    repeats, sums = tl.zeros([TOKENS, CLASSES], i32), tl.zeros([TOKENS, CLASSES], i64)
    probabilities = tl.zeros([TOKENS, CLASSES], f64)
    for first in range(0, k, CLASSES):
        entry, here = entries(token, live, first, k, CLASSES)
        class_id, log_prob = tl.load(ids + entry, here, 0), tl.load(log_probs + entry, here, 0.0)
        column, is_padding = class_id - vocab_start, class_id == top.PADDING
        logit = tl.load(row + column * x_col, here & (column >= 0) & (column < width), 0.0).to(f64)
        if cap > 0:
            logit = tanh(logit * scale / cap) * cap
        tl.store(chosen + entry, tl.where(is_padding, float("-inf"), logit), here)

        word = class_id + log_prob.to(i64, bitcast=True)
        sums += tl.where(here, checksum_term(word, entry - token * k), 0)
        probabilities += tl.where(here, tl.exp(log_prob * top.ROUNDED_DOWN), 0.0)
        class_id = tl.where(is_padding & (log_prob == float("-inf")), 0, class_id)
        lowest, highest = tl.minimum(lowest, class_id), tl.maximum(highest, class_id)
        repeats |= is_repeat(sorted_ids, entry, here, token * k).to(i32)
    least = tl.maximum(tl.min(lowest, 1, keep_dims=True), options.NO_ID + 1)
    one_id = tl.where(least < 0, least, tl.max(highest, 1, keep_dims=True))
    is_too_probable = only_if(kind - top.RENORMALISED, tl.sum(probabilities, 1, keep_dims=True) > top.LARGEST_TOTAL)
    one_id = tl.where(is_too_probable, headers.TOO_PROBABLE, one_id)
    one_id = tl.where(tl.max(repeats, 1, keep_dims=True) != 0, headers.REPEATED_ID, one_id)
    is_masked = tl.load(target + token, live, 0) == options.MASKED
    tl.store(reported + token, tl.where(is_masked, options.NO_ID, one_id), live)
    tl.store(checksum + token, (tl.sum(sums, 1, keep_dims=True) & checksums.LOW_BITS).to(f64), live)


@triton.jit
def _sides(inputs, first, student_map, teacher_map, CLASSES: tl.constexpr):
    """Load a block of the k classes, and map each model's values to ``(x - origin) * scale - offset``.

    Returns the student's and the teacher's, with -inf past the k, and then the block's offsets and its mask.
    """
    chosen, rank_stride, ranks, log_probs, token, live, k = inputs
    entry, here = entries(token, live, first, k, CLASSES)
    logit = tl.zeros(entry.shape, f64)
    for rank in range(ranks):
        logit += tl.load(chosen + rank * rank_stride.to(i64) + entry, here, 0.0)
    student = (logit - student_map[0]) * student_map[1] - student_map[2]
    teacher = (tl.load(log_probs + entry, here, 0.0) - teacher_map[0]) * teacher_map[1] - teacher_map[2]
    return tl.where(here, student, float("-inf")), tl.where(here, teacher, float("-inf")), entry, here


@triton.jit
def _weighted(weight, value):
    return tl.where(weight == 0, 0.0, weight * value)


@triton.jit
def _terms(student, teacher, divergence, beta):
    """Return each class's term of the divergence, and its derivative by the student's log-probability.

    ``student`` and ``teacher`` are log-probabilities.
    """
    q, p = tl.exp(student), tl.exp(teacher)
    term, dlog_q = _weighted(p, tl.where(divergence == pair.FORWARD_KL, teacher, 0.0) - student), -p
    if divergence == pair.REVERSE_KL:
        term = _weighted(q, student - teacher)
        dlog_q = term + q
    if divergence == pair.JSD:
        on_p = tl.full((), beta, f64)
        high = tl.maximum(student, teacher)
        mixed = high + tl.log(on_p * tl.exp(teacher - high) + (1.0 - on_p) * tl.exp(student - high))
        dlog_q = (1.0 - on_p) * _weighted(q, student - mixed)
        term = on_p * _weighted(p, teacher - mixed) + dlog_q
    return term, dlog_q


@kernel
def divergence_kernel(
    results, top_k_dlogits, chosen, log_probs, target, tokens: i64, k: i32, ranks: i32, rank_stride: i64, kind: i32,
    eps: f64, divergence: i32, beta: f64, softcap: f64, TOKENS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """Compute the divergence in four passes over the k classes: their maxima, their sums, the loss, its gradient."""
    token, live = own_tokens(tokens, TOKENS)
    inputs, own = (chosen, rank_stride, ranks, log_probs, token, live, k), results + token * at.RESULTS
    zero, zeros = tl.zeros([TOKENS, 1], f64), tl.zeros([TOKENS, CLASSES], f64)
    nan_if_invalid, scale = tl.load(own + at.LOSS, live, 0.0), tl.load(own + at.SCALE, live, 1.0)
    cap = tl.full((), softcap, f64)
    unit = tl.where(cap > 0, 1.0, scale)  # the student's capped logits are divided by the temperature already
    row_peak, log_sum = tl.load(own + at.ROW_PEAK, live, 0.0), -tl.log(tl.load(own + at.INVERSE_SUM, live, 1.0))

    peaks_q, peaks_p, unchanged = zeros - float("inf"), zeros - float("inf"), (zero, zero + 1.0, zero)
    for first in range(0, k, CLASSES):
        student, teacher, _entry, _here = _sides(inputs, first, unchanged, unchanged, CLASSES)
        peaks_q, peaks_p = tl.maximum(peaks_q, student), tl.maximum(peaks_p, teacher)
    # A row's peak is that of all classes for "raw", -inf for "renormalised", and that of the others for "tail".
    origin_q = (
        tl.where(kind == top.RAW, row_peak, tl.maximum(tl.max(peaks_q, 1, keep_dims=True), row_peak)) + nan_if_invalid
    )
    origin_p = tl.where(kind == top.RENORMALISED, tl.max(peaks_p, 1, keep_dims=True), 0.0)
    scale_p = tl.where(kind == top.RENORMALISED, scale, 1.0)

    sums_q, sums_p, entropies = zeros, zeros, zeros
    for first in range(0, k, CLASSES):
        student, teacher, _entry, _here = _sides(
            inputs, first, (origin_q, unit, zero), (origin_p, scale_p, zero), CLASSES
        )
        sums_q, sums_p = sums_q + tl.exp(student), sums_p + tl.exp(teacher)
        entropies -= _weighted(tl.exp(teacher), teacher)
    sum_p = tl.sum(sums_p, 1, keep_dims=True)
    tail_q = tl.where(kind == top.TAIL, (row_peak - origin_q) * unit + log_sum, float("-inf"))
    offset_q = tl.where(kind == top.RAW, log_sum, tl.log(tl.sum(sums_q, 1, keep_dims=True) + tl.exp(tail_q)))
    maps = (origin_q, unit, offset_q), (origin_p, scale_p, tl.where(kind == top.RENORMALISED, tl.log(sum_p), 0.0))

    # Where the student has no other class, a rest that is only the teacher's rounding must not make the loss infinite.
    rest, rounding = 1.0 - sum_p, tl.full((), eps, f64) * (4.0 + tl.sum(entropies, 1, keep_dims=True))
    resolution = tl.full((), eps, f64) * tl.abs(tl.sum(entropies, 1, keep_dims=True))  # of the teacher's total
    is_lost = (rest <= resolution) & (tl.exp(tail_q - offset_q) > 0)
    rest = tl.where((rest < 0) | ((tail_q == float("-inf")) & (rest < rounding)), 0.0, rest)
    tail_term, tail_dlog_q = _terms(tail_q - offset_q, tl.log(rest), divergence, beta)
    losses, dlog_qs = zeros, zeros
    for first in range(0, k, CLASSES):
        student, teacher, _entry, _here = _sides(inputs, first, maps[0], maps[1], CLASSES)
        term, dlog_q = _terms(student, teacher, divergence, beta)
        losses, dlog_qs = losses + term, dlog_qs + dlog_q
    loss = tl.sum(losses, 1, keep_dims=True) + tl.where(kind == top.TAIL, tail_term, 0.0)
    total_dlog_q = tl.sum(dlog_qs, 1, keep_dims=True) + tl.where(kind == top.TAIL, tail_dlog_q, 0.0)

    kept = tl.load(target + token, live, 0) != options.MASKED
    for first in range(0, k, CLASSES):
        student, teacher, entry, here = _sides(inputs, first, maps[0], maps[1], CLASSES)
        dlogits = _terms(student, teacher, divergence, beta)[1] - _weighted(tl.exp(student), total_dlog_q)
        if cap > 0:  # padding is -inf, and gets a slope of 0
            squashed = tl.maximum(_sides(inputs, first, unchanged, unchanged, CLASSES)[0] / cap, -1.0)
            dlogits *= (1.0 - squashed) * (1.0 + squashed)
        tl.store(top_k_dlogits + entry, tl.where(kept, dlogits * scale, 0.0), here)
    others = tl.where(kind == top.TAIL, tail_dlog_q - _weighted(tl.exp(tail_q - offset_q), total_dlog_q), 0.0)
    others = tl.where(kind == top.RAW, -total_dlog_q, others)
    tl.store(own + at.LOSS, nan_if_invalid + tl.where(kept, loss, 0.0), live)
    is_invalid = (nan_if_invalid != nan_if_invalid) | tl.where(divergence == pair.REVERSE_KL, kept & is_lost, False)
    tl.store(own + at.WEIGHT, tl.where(is_invalid, at.INVALID, kept.to(f64)), live)
    tl.store(own + at.KEPT, (kept & (others != 0)).to(f64), live)
    tl.store(own + at.ON_SOFTMAX, others, live)
    tl.store(own + at.ON_TARGET, zero, live)


@kernel
def put_kernel(
    out, columns, top_k_dlogits, results, grad_loss, factor, tokens: i64, k: i32, width: i64, loss_stride: i64,
    has_factor: i32, TOKENS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    token, live = own_tokens(tokens, TOKENS)
    share = tl.load(results + token * at.RESULTS + at.WEIGHT, live, 0.0) * tl.load(factor, has_factor != 0, 1.0)
    upstream = tl.load(grad_loss + token * loss_stride, live, 0.0)
    for first in range(0, k, CLASSES):
        entry, here = entries(token, live, first, k, CLASSES)
        column, value = (
            tl.load(columns + entry, here, -1),
            _weighted(share, upstream * tl.load(top_k_dlogits + entry, here, 0.0)),
        )
        tl.store(out + token * width + column, value.to(upstream.dtype), (column >= 0) & (column < width))
