"""The Triton kernels that have a few numbers for each token, in fp64. ``interface.py`` has the arithmetic.

Each is compiled once: its options are run-time arguments, and an absent tensor is a dummy pointer with a flag.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-subclassing-any

import functools
import inspect

import triton
import triton.language as tl
from triton.language import float64 as f64
from triton.language import int32 as i32
from triton.language import int64 as i64

from impls.kernels import (
    candidate_interface,
    checksums,
    headers,
    options,
    pair_interface,
    sparse_interface,
    top_k_interface,
)
from impls.kernels import interface as at


@functools.cache
def _constants() -> str:
    """Return, as text, the constants of every module whose attributes a kernel reads, as in ``at.LOSS``."""
    modules = at, candidate_interface, checksums, headers, options, pair_interface, sparse_interface, top_k_interface
    return repr([(name, value) for module in modules for name, value in vars(module).items() if name.isupper()])


class _Kernel(triton.JITFunction):
    """A kernel that is compiled again when ``_constants()`` changes, which Triton's own cache key leaves out."""

    @property
    def cache_key(self) -> str:
        return super().cache_key + _constants()


def kernel(function):
    """Compile as ``triton.jit`` does, but without specialising on an argument's alignment or on a value of 1."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return (triton.jit if triton.knobs.runtime.interpret else _Kernel)(function, do_not_specialize=names)


@triton.jit
def only_if(flag, mask):
    """Return ``mask & (flag != 0)``, written in a form that the interpreter gets right for a scalar flag."""
    return tl.where(flag != 0, mask, False)


@triton.jit
def is_kept(ids, ignores, ignore_index):
    return tl.where(ignores != 0, ids != ignore_index, True)


@triton.jit
def scales(token, live, token_temperature, per_token, temperature):
    """Return 1 / temperature for each token, in fp64."""
    given = tl.load(token_temperature + token, only_if(per_token, live), 1.0)
    return 1.0 / tl.where(per_token != 0, given, tl.full((), temperature, f64))


@triton.jit
def scramble(word):
    word = (word ^ (word >> 32)) * checksums.MULTIPLIER
    return word ^ (word >> 32)


@triton.jit
def checksum_term(word, index):
    return scramble(word + (index.to(i64) + 1) * checksums.STEP)


@triton.jit
def bits_at(pointers, mask):
    """Load fp64 numbers as int64 words, with 0 where they are masked."""
    return tl.load(pointers, mask, 0.0).to(i64, bitcast=True)


@triton.jit
def write_checksums(out, target, tokens, ignores, ignore_index, token_temperature, per_token, compared):
    """Write a header's three checksums, as ``checksums.py`` defines them. With ``of_settings`` 0, all are 0."""
    of_settings, of_shape, constants, constant_count, token_checksum, has_token_checksum = compared
    lane = tl.arange(0, 512).to(i64)
    of_constants, of_tokens = tl.zeros(lane.shape, i64), tl.zeros(lane.shape, i64)
    for first in range(0, constant_count, 512):
        index = first + lane
        live = index < constant_count
        of_constants += tl.where(live, checksum_term(bits_at(constants + index, live), index), 0)
    for first in range(0, tl.where(of_settings != 0, tokens, 0), 512):
        token = first + lane
        live = token < tokens
        ids = tl.load(target + token, live, 0)
        word = ids + bits_at(token_temperature + token, only_if(per_token, live))
        word += bits_at(token_checksum + token, only_if(has_token_checksum, live)) * checksums.MULTIPLIER
        of_tokens += tl.where(live & is_kept(ids, ignores, ignore_index), checksum_term(word, token), 0)
    tl.store(out + at.SETTINGS, of_settings.to(f64))
    tl.store(out + at.CONSTANTS, (tl.sum(of_constants, 0) & checksums.LOW_BITS).to(f64))
    tl.store(out + at.TOKENS, ((tl.sum(of_tokens, 0) + of_shape) & checksums.LOW_BITS).to(f64))


@triton.jit
def write_header(
    out, start, size, target, tokens, ignores, ignore_index, token_temperature, per_token, with_softmax, compared
):
    write_checksums(out, target, tokens, ignores, ignore_index, token_temperature, per_token, compared)
    lane = tl.arange(0, 1024).to(i64)
    lowest, highest = tl.full(lane.shape, 2**62, i64), tl.full(lane.shape, -(2**62), i64)
    lowest_temperature = tl.full(lane.shape, float("inf"), f64)
    for first in range(0, tokens, 1024):
        token = tl.minimum(first + lane, tokens - 1)  # lanes past the end repeat the last token
        ids = tl.load(target + token)
        kept = is_kept(ids, ignores, ignore_index)
        ids = tl.where(kept, ids, 0)
        lowest, highest = tl.minimum(lowest, ids), tl.maximum(highest, ids)
        is_used = tl.where(with_softmax != 0, True, kept)
        temperature = tl.load(token_temperature + token, only_if(per_token, is_used), 1.0)
        lowest_temperature = tl.minimum(
            lowest_temperature, tl.where(temperature == temperature, temperature, float("-inf"))
        )
    tl.store(out + at.START, start.to(f64))
    tl.store(out + at.SIZE, size.to(f64))
    tl.store(out + at.LOWEST_ID, tl.where(tokens > 0, tl.min(lowest, 0), 0).to(f64))
    tl.store(out + at.HIGHEST_ID, tl.where(tokens > 0, tl.max(highest, 0), 0).to(f64))
    tl.store(out + at.LOWEST_TEMPERATURE, tl.where(tokens > 0, tl.min(lowest_temperature, 0), 1.0))


@kernel
def header_kernel(
    out, target, token_temperature, constants, token_checksum, tokens: i64, start: i64, size: i64,
    ignores: i32, ignore_index: i64, per_token: i32, with_softmax: i32,
    of_settings: i64, of_shape: i64, constant_count: i64, has_token_checksum: i32,
):  # fmt: skip
    compared = (of_settings, of_shape, constants, constant_count, token_checksum, has_token_checksum)
    write_header(
        out, start, size, target, tokens, ignores, ignore_index, token_temperature, per_token, with_softmax, compared
    )


@triton.jit
def check_headers(first_header, stride, ranks, length, vocab_size, class_count):
    """Return the number of classes if all ranks' headers are valid and their checksums match, or else NaN.

    The headers are ``stride`` apart. Their ranges must cover ``0:length``, or the
    classes if ``length`` is negative.
    """
    lane = tl.arange(0, 32).to(i64)
    sizes = tl.zeros(lane.shape, f64)
    for first in range(0, ranks, 32):
        sizes += tl.load(first_header + (first + lane) * stride + at.SIZE, first + lane < ranks, 0.0)
    covered = tl.sum(sizes, 0)
    classes = tl.where(vocab_size > 0, vocab_size.to(f64), covered)

    faults, shared = tl.zeros(lane.shape, i32), tl.zeros(lane.shape, f64)
    for first in range(0, ranks, 32):
        header, live = first_header + (first + lane) * stride, first + lane < ranks
        start, size = tl.load(header + at.START, live, 0.0), tl.load(header + at.SIZE, live, 0.0)
        valid = (tl.load(header + at.LOWEST_ID, live, 0.0) >= 0) & (
            tl.load(header + at.HIGHEST_ID, live, 0.0) < classes
        )
        valid &= tl.load(header + at.LOWEST_TEMPERATURE, live, 1.0) > 0
        valid &= (size == 0) | (start >= 0) & (start + size <= covered)
        for field in range(at.SETTINGS, tl.where(length < 0, at.HEADER, at.TOKENS)):
            valid &= (tl.load(header + field, live, 0.0) == tl.load(first_header + field)) | ~live
        faults += tl.where(valid, 0, 1)
        for other in range(0, tl.where(covered > 0, ranks, 0)):
            other_start = tl.load(first_header + other * stride.to(i64) + at.START)
            other_stop = other_start + tl.load(first_header + other * stride.to(i64) + at.SIZE)
            shared += tl.maximum(tl.minimum(start + size, other_stop) - tl.maximum(start, other_start), 0.0)
    # Ranges that lie within their total size tile it exactly if each overlaps only itself.
    tiled = (tl.sum(faults, 0) == 0) & (tl.sum(shared, 0) == covered)
    weights_fit = (class_count == 0) | (class_count.to(f64) == classes) | (class_count.to(f64) == covered)
    fits = tl.where(length < 0, (classes <= covered) & weights_fit, covered == length.to(f64))
    return tl.where(tiled & fits, classes, float("nan"))


@triton.jit
def store_statistics(out, live, statistics):
    peak, total, target, spread, mass, moment, top, likeliest = statistics
    tl.store(out + at.PEAK, peak, live)
    tl.store(out + at.SUM, total, live)
    tl.store(out + at.TARGET, target, live)
    tl.store(out + at.SPREAD, spread, live)
    tl.store(out + at.MASS, mass, live)
    tl.store(out + at.MOMENT, moment, live)
    tl.store(out + at.TOP, top, live)
    tl.store(out + at.LIKELIEST, likeliest, live)


@triton.jit
def _merge(first_shard, stride, shards, live, unit):
    """Merge the shards' softmax statistics into each token's over all of them, four shards at a time.

    Returns them in the order of ``interface.py``. ``unit`` multiplies differences of maxima: it is 1 / temperature, or
    1 under a soft cap. The lanes are joined after the loops. Triton 3.6 and older fail an assertion on a loop that
    reduces what it loads.
    """
    lane = tl.arange(0, 4).to(i64)[None, :]
    zero = tl.zeros([live.shape[0], 4], f64)
    highest, tops, likeliest = zero - float("inf"), zero - float("inf"), zero + float("inf")
    for first in range(0, shards, 4):
        shard, here = first_shard[:, None] + (first + lane) * stride, live[:, None] & (first + lane < shards)
        highest = tl.maximum(highest, tl.load(shard + at.PEAK, here, float("-inf")))
        tops = tl.maximum(tops, tl.load(shard + at.TOP, here, float("-inf")))
    peak, top = tl.max(highest, 1), tl.max(tops, 1)
    total, target, spread, mass, moment = zero, zero, zero, zero, zero
    for first in range(0, shards, 4):
        shard, here = first_shard[:, None] + (first + lane) * stride, live[:, None] & (first + lane < shards)
        peaks, sums = tl.load(shard + at.PEAK, here, float("-inf")), tl.load(shard + at.SUM, here, 0.0)
        drop = tl.where(peaks == float("-inf"), 0.0, (peak[:, None] - peaks) * unit[:, None])
        shrink = tl.exp(-drop)
        total += shrink * sums
        target += tl.load(shard + at.TARGET, here, 0.0)
        masses = tl.load(shard + at.MASS, here, 0.0)
        spread += tl.load(shard + at.SPREAD, here, 0.0) + masses * drop
        mass += masses
        moment += shrink * tl.load(shard + at.MOMENT, here, 0.0) + shrink * drop * sums
        has_top = here & (tl.load(shard + at.TOP, here, 0.0) == top[:, None])
        likeliest = tl.minimum(likeliest, tl.load(shard + at.LIKELIEST, has_top, float("inf")))
    total, target, spread, mass = tl.sum(total, 1), tl.sum(target, 1), tl.sum(spread, 1), tl.sum(mass, 1)
    return peak, total, target, spread, mass, tl.sum(moment, 1), top, tl.min(likeliest, 1)


@kernel
def join_kernel(
    out, pieces, token_temperature, tokens: i64, parts: i32, per_token: i32, temperature: f64, softcap: f64,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """Merge the softmax statistics in ``pieces``, which are of ``parts`` ranges of each row, into ``out``."""
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    unit = tl.where(softcap > 0, 1.0, scales(token, live, token_temperature, per_token, temperature))
    offset = token * at.STATISTICS
    store_statistics(out + offset, live, _merge(pieces + offset, tokens * at.STATISTICS, parts, live, unit))


@kernel
def finish_kernel(
    out, is_valid, messages, target, class_weight, token_temperature, tokens: i64, ranks: i32, stride: i64,
    ignores: i32, ignore_index: i64, vocab_size: i64, class_count: i64, per_token: i32,
    temperature: f64, softcap: f64, label_smoothing: f64, z_loss: f64, soft: i32, spreads: i32, with_entropy: i32,
    TOKENS: tl.constexpr,
):  # fmt: skip
    classes = check_headers(messages, stride, ranks, tl.full((), -1, i64), vocab_size, class_count)
    token = tl.program_id(0).to(i64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    ids, scale = tl.load(target + token, live, 0), scales(token, live, token_temperature, per_token, temperature)
    unit = tl.where(softcap > 0, 1.0, scale)
    first_shard = messages + at.HEADER + token * at.STATISTICS
    peak, total, at_target, spread, mass, moment, _, likeliest = _merge(first_shard, stride, ranks, live, unit)

    smoothing, log_sum = tl.full((), label_smoothing, f64), tl.log(total)
    weighs = only_if(class_count * (1 - soft), live)
    weight = tl.load(class_weight + tl.maximum(tl.minimum(ids, class_count - 1), 0), weighs, 1.0)
    zero = tl.zeros([TOKENS], f64)
    loss, on_target, on_weight = zero, zero, zero
    if soft == 0:
        on_target = weight * (1.0 - smoothing)
        loss = on_target * ((peak - at_target) * unit + log_sum)
    on_softmax = on_target
    if spreads != 0:
        on_weight = zero + tl.where(soft != 0, 1.0, smoothing / classes)
        loss += on_weight * (spread + mass * log_sum)
        on_softmax += on_weight * mass
    if z_loss > 0:
        z, lse = tl.full((), z_loss, f64), peak * unit + log_sum
        loss += z * lse * lse
        on_softmax += 2.0 * z * lse
    depth = tl.where(with_entropy != 0, moment / total, 0.0)

    kept, valid = is_kept(ids, ignores, ignore_index), classes == classes
    tl.store(is_valid, valid.to(i32))
    results = out + token * at.RESULTS
    tl.store(results + at.LOSS, tl.where(valid, tl.where(kept, loss, 0.0), float("nan")), live)
    tl.store(results + at.WEIGHT, tl.where(valid, tl.where(kept, weight, 0.0), at.INVALID), live)
    tl.store(results + at.ENTROPY, tl.where(valid, tl.where(kept, log_sum + depth, 0.0), float("nan")), live)
    tl.store(results + at.KEPT, tl.where(kept, 1.0, zero), live)
    tl.store(results + at.TARGET_ID, ids.to(f64), live)
    tl.store(results + at.SCALE, scale, live)
    tl.store(results + at.ROW_PEAK, peak, live)
    tl.store(results + at.INVERSE_SUM, tl.where(valid, 1.0 / total, float("nan")), live)
    tl.store(results + at.DEPTH, depth, live)
    tl.store(results + at.PREDICTION, tl.where(kept, likeliest, -1.0), live)
    tl.store(results + at.ON_SOFTMAX, on_softmax, live)
    tl.store(results + at.ON_TARGET, on_target, live)
    tl.store(results + at.ON_WEIGHT, on_weight, live)


@kernel
def total_kernel(loss, factor, is_valid, parts, count: i64, stride: i64, length: i64, vocab_size: i64, mean: i32):
    """Take the mean or sum of the losses. It runs as one program, so that the order of the sum is fixed."""
    lane = tl.arange(0, 1024).to(i64)
    losses, weights = tl.zeros(lane.shape, f64), tl.zeros(lane.shape, f64)
    for first in range(0, count, 1024):
        part, live = parts + (first + lane) * stride, first + lane < count
        losses += tl.load(part + at.LOSS, live, 0.0)
        weights += tl.load(part + at.WEIGHT, live, 0.0)
    weight = tl.where(mean != 0, tl.sum(weights, 0), 1.0)
    result = tl.where(weight != 0, tl.sum(losses, 0) / weight, float("nan"))
    inverse = tl.where(weight != 0, 1.0 / weight, 0.0)
    if length >= 0:
        classes = check_headers(parts + stride - at.HEADER, stride, count, length, vocab_size, tl.full((), 0, i64))
        valid = (classes == classes) & (tl.sum(weights, 0) != at.INVALID)
        result, inverse = tl.where(valid, result, float("nan")), tl.where(valid, inverse, float("nan"))
        tl.store(is_valid, valid.to(i32))
    tl.store(loss, result)
    tl.store(factor, inverse)
