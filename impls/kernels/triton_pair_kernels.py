"""The Triton kernels of ``pair_interface.py``.

A program holds one block of ROWS rows and BLOCK columns of each side in registers, so none has a loop over a row. The
blocks' statistics are merged in fp64, as the ranks' are. ALIGNED says that every row starts on a multiple of 8
elements and is contiguous, which lets it move in vectors. The divergence is a branch that all threads take alike.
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
from impls.kernels.triton_tokens import is_kept, judge, kernel, only_if, scales


@triton.jit
def _place(width, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """This program's rows and columns, and which of the columns exist."""
    row = tl.program_id(0).to(i64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ALIGNED:
        width = width // 8 * 8
    return row, col, col < width


@triton.jit
def _pointers(base, row, col, inner, outer_stride, inner_stride, step, ALIGNED: tl.constexpr):
    offset = (row // inner) * outer_stride + (row % inner) * inner_stride
    if ALIGNED:
        offset, step = offset // 8 * 8, 1
    return base + offset + col.to(i64) * step


@triton.jit
def _excess(x):
    """``exp(x) - 1 - x`` for a ``_near`` x."""
    return x * x * (((((x * (1 / 5040) + 1 / 720) * x + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5)


@triton.jit
def _near(x, WORK: tl.constexpr):
    """The series are cut for fp32, and fp64 does without them."""
    return tl.abs(x) < (at.NEAR if tl.float32 == WORK else 0.0)


@triton.jit
def _store_statistics(out, live, peak_a, peak_b, sum_a, sum_b, cross):
    tl.store(out + at.PEAK_A, peak_a, live)
    tl.store(out + at.PEAK_B, peak_b, live)
    tl.store(out + at.SUM_A, sum_a, live)
    tl.store(out + at.SUM_B, sum_b, live)
    tl.store(out + at.CROSS, cross, live)


@kernel
def pair_statistics_kernel(
    logits, teacher, target, token_temperature, out, tokens: i64, inner: i64, width: i32,
    x_outer: i64, x_inner: i64, x_step: i64, teacher_outer: i64, teacher_inner: i64, teacher_step: i64,
    ignores: i32, ignore_index: i64, per_token: i32, temperature: f64, divergence: i32,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    row, col, real = _place(width, ROWS, BLOCK, ALIGNED)
    live = row < tokens
    mask = live & is_kept(tl.load(target + row, live, 0), ignores, ignore_index) & real
    scale = scales(row, live, token_temperature, per_token, temperature).to(WORK)
    b = tl.load(_pointers(logits, row, col, inner, x_outer, x_inner, x_step, ALIGNED), mask, 0.0).to(WORK)
    a = tl.load(_pointers(teacher, row, col, inner, teacher_outer, teacher_inner, teacher_step, ALIGNED), mask, 0.0)
    a, b = tl.where(mask, a.to(WORK), float("-inf")), tl.where(mask, b, float("-inf"))
    if divergence == at.REVERSE_KL:
        a, b = b, a

    peak_a, peak_b = tl.max(a, 1, keep_dims=True), tl.max(b, 1, keep_dims=True)
    a -= tl.where(peak_a == float("-inf"), 0.0, peak_a)
    b -= tl.where(peak_b == float("-inf"), 0.0, peak_b)
    gap = tl.where(divergence == at.SOFT_CROSS_ENTROPY, b, b - a) * scale
    exp_a, exp_b = tl.exp(a * scale), tl.exp(b * scale)
    crosses = tl.where(exp_a == 0, 0.0, exp_a * gap)
    sum_a, sum_b = tl.sum(exp_a, 1, keep_dims=True).to(f64), tl.sum(exp_b, 1, keep_dims=True).to(f64)
    cross = tl.sum(crosses, 1, keep_dims=True).to(f64)
    if divergence != at.SOFT_CROSS_ENTROPY:
        excesses = tl.where(_near(gap, WORK), exp_a * _excess(gap), exp_b - exp_a - crosses)
        excess = tl.sum(excesses, 1, keep_dims=True).to(f64)
        sum_b = tl.where(excess < at.SMALL_EXCESS * sum_a, sum_a + cross + excess, sum_b)
    own = out + (tl.program_id(1).to(i64) * tokens + row) * at.STATISTICS
    _store_statistics(own, live, peak_a, peak_b, sum_a, sum_b, cross)


@triton.jit
def _merge(first, stride, parts, live, scale, divergence):
    """Whole rows' statistics from those of their parts."""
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
    out, pieces, token_temperature, tokens: i64, parts: i32, per_token: i32, temperature: f64, divergence: i32,
    TOKENS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    scale, first = scales(token, live, token_temperature, per_token, temperature), pieces + token * at.STATISTICS
    peak_a, peak_b, sum_a, sum_b, cross = _merge(first, tokens.to(i64) * at.STATISTICS, parts, live, scale, divergence)
    _store_statistics(out + token * at.STATISTICS, live, peak_a, peak_b, sum_a, sum_b, cross)


@kernel
def pair_finish_kernel(
    out, messages, target, token_temperature, tokens: i64, ranks: i32, stride: i64, ignores: i32, ignore_index: i64,
    vocab_size: i64, per_token: i32, temperature: f64, divergence: i32, TOKENS: tl.constexpr,
):  # fmt: skip
    classes = judge(messages, stride, ranks, tl.full((), -1, i64), vocab_size, tl.full((), 0, i64))
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live, sound = token < tokens, classes == classes
    kept = is_kept(tl.load(target + token, live, 0), ignores, ignore_index)
    scale = scales(token, live, token_temperature, per_token, temperature)
    first = messages + interface.HEADER + token * at.STATISTICS
    peak_a, peak_b, sum_a, sum_b, cross = _merge(first, stride.to(i64), ranks, live, scale, divergence)
    sum_a, sum_b = tl.where(sound, sum_a, float("nan")), tl.where(sound, sum_b, float("nan"))
    loss = tl.log(sum_b / tl.where(divergence == at.SOFT_CROSS_ENTROPY, 1.0, sum_a)) - cross / sum_a
    loss = tl.where(only_if(divergence - at.JSD, kept), tl.where(loss < 0, 0.0, loss), 0.0)
    if divergence == at.REVERSE_KL:
        peak_a, peak_b, sum_a, sum_b = peak_b, peak_a, sum_b, sum_a
    results = out + token * at.RESULTS
    tl.store(results + at.LOSS, tl.where(sound, loss, float("nan")), live)
    tl.store(results + at.WEIGHT, kept.to(f64), live)
    tl.store(results + at.SCALE, scale, live)
    tl.store(results + at.STUDENT_PEAK, peak_b, live)
    tl.store(results + at.TEACHER_PEAK, peak_a, live)
    tl.store(results + at.STUDENT_SUM, sum_b, live)
    tl.store(results + at.TEACHER_SUM, sum_a, live)
    tl.store(results + at.CENTRE, loss, live)


@triton.jit
def _compare(students, teachers, mask, results, live, WORK: tl.constexpr):
    """A block's probabilities, which are 0 where it is masked, and their gap."""
    scale = tl.load(results + at.SCALE, live, 1.0).to(WORK)
    sum_q, sum_p = tl.load(results + at.STUDENT_SUM, live, 1.0), tl.load(results + at.TEACHER_SUM, live, 1.0)
    below_q = tl.load(students, mask, 0.0).to(WORK) - tl.load(results + at.STUDENT_PEAK, live, 0.0).to(WORK)
    below_p = tl.load(teachers, mask, 0.0).to(WORK) - tl.load(results + at.TEACHER_PEAK, live, 0.0).to(WORK)
    q = tl.where(mask, tl.exp(below_q * scale) * (1.0 / sum_q).to(WORK), 0.0)
    p = tl.where(mask, tl.exp(below_p * scale) * (1.0 / sum_p).to(WORK), 0.0)
    return q, p, (below_q - below_p) * scale - tl.log(sum_q / sum_p).to(WORK)


@triton.jit
def _jsd(q, p, gap, beta, WORK: tl.constexpr):
    """Each class's term and score. Both come from the gap alone, so neither cancels."""
    exact = tl.full((), beta, f64)
    on_p, on_q = exact.to(WORK), (1.0 - exact).to(WORK)
    size, near = tl.abs(gap), _near(gap, WORK)
    high_weight, low_weight, decay = tl.where(gap > 0, on_q, on_p), tl.where(gap > 0, on_p, on_q), tl.exp(-size)
    # The log of the mixture over the likelier side, which is log(1 + x).
    x = low_weight * tl.where(near, _excess(-size) - size, decay - 1.0)
    z = x / (x + 2.0)
    atanh = z * ((((z * z * (1 / 9) + 1 / 7) * z * z + 1 / 5) * z * z + 1 / 3) * z * z + 1.0)
    over_high = tl.where(_near(x, WORK), 2.0 * atanh, tl.log(high_weight + low_weight * decay))
    over_q, over_p = tl.where(gap > 0, over_high, over_high + size), tl.where(gap > 0, over_high + size, over_high)
    terms = on_p * tl.where(p == 0, 0.0, p * tl.where(near, _excess(over_p), -over_p))
    return terms + on_q * tl.where(q == 0, 0.0, q * tl.where(near, _excess(over_q), -over_q)), -on_q * over_q


@kernel
def pair_mixture_kernel(
    logits, teacher, results, out, tokens: i64, inner: i64, width: i32,
    x_outer: i64, x_inner: i64, x_step: i64, teacher_outer: i64, teacher_inner: i64, teacher_step: i64, beta: f64,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    row, col, real = _place(width, ROWS, BLOCK, ALIGNED)
    live, own = row < tokens, results + row * at.RESULTS
    students = _pointers(logits, row, col, inner, x_outer, x_inner, x_step, ALIGNED)
    teachers = _pointers(teacher, row, col, inner, teacher_outer, teacher_inner, teacher_step, ALIGNED)
    q, p, gap = _compare(students, teachers, (tl.load(own + at.WEIGHT, live, 0.0) != 0) & real, own, live, WORK)
    terms, score = _jsd(q, p, gap, beta, WORK)
    part = out + (tl.program_id(1).to(i64) * tokens + row) * 2
    tl.store(part, tl.sum(terms, 1, keep_dims=True), live)
    tl.store(part + 1, tl.sum(tl.where(q == 0, 0.0, q * score), 1, keep_dims=True), live)


@kernel
def pair_gradient_kernel(
    logits, teacher, grad, results, to_loss, factor, tokens: i64, inner: i64, width: i32,
    x_outer: i64, x_inner: i64, x_step: i64, teacher_outer: i64, teacher_inner: i64, teacher_step: i64,
    grad_outer: i64, grad_inner: i64, grad_step: i64, loss_step: i64, has_factor: i32, divergence: i32, beta: f64,
    WORK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    row, col, real = _place(width, ROWS, BLOCK, ALIGNED)
    live, own = row < tokens, results + row * at.RESULTS
    share = tl.load(own + at.WEIGHT, live, 0.0) * tl.load(factor, has_factor != 0, 1.0)
    upstream = tl.load(to_loss + row * loss_step, live, 0.0).to(f64)
    times = tl.where(share == 0, 0.0, share * tl.load(own + at.SCALE, live, 0.0) * upstream).to(WORK)
    students = _pointers(logits, row, col, inner, x_outer, x_inner, x_step, ALIGNED)
    teachers = _pointers(teacher, row, col, inner, teacher_outer, teacher_inner, teacher_step, ALIGNED)
    q, p, score = _compare(students, teachers, live & (times != 0) & real, own, live, WORK)
    slope = q - p
    if (divergence == at.REVERSE_KL) | (divergence == at.JSD):
        if divergence == at.JSD:
            _, score = _jsd(q, p, score, beta, WORK)
        slope = tl.where(q == 0, 0.0, q * (score - tl.load(own + at.CENTRE, live, 0.0).to(WORK)))
    tl.store(_pointers(grad, row, col, inner, grad_outer, grad_inner, grad_step, ALIGNED), slope * times, live & real)
