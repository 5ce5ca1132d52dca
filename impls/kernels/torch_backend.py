"""The cross-entropy kernels as torch ops: the reference. Taking a block of rows at a time keeps temporaries small."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from impls.kernels import checksums
from impls.kernels import interface as at
from impls.kernels.interface import Rows, Upstream, Valid
from impls.kernels.options import Options

# Elements per block: one that fits the L2 cache, or one that hides a GPU's launch latency.
CPU_BLOCK = 1 << 17
GPU_BLOCK = 1 << 24

Block = tuple[slice, ...]


def header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    # Filled in place: a copy from a Python list would make the host wait for a GPU.
    out[: at.HEADER].zero_()
    for field, value in ((at.START, start), (at.SIZE, size), (at.LOWEST_TEMPERATURE, 1)):
        out[field].fill_(value)
    kept = kept_tokens(target, options)
    if options.settings:
        _write_checksums(target.flatten(), kept, options, out)
    if not target.numel():
        return
    out[at.LOWEST_ID], out[at.HIGHEST_ID] = torch.where(kept, target.flatten(), 0).aminmax()
    if options.token_temperature is not None:
        used = torch.where(kept | options.with_softmax, options.token_temperature, 1)
        out[at.LOWEST_TEMPERATURE] = used.masked_fill(used.isnan(), -math.inf).min()


def _write_checksums(words: Tensor, kept: Tensor, options: Options, out: Tensor) -> None:
    of_settings, of_shape = checksums.on_the_host(options)
    out[at.SETTINGS].fill_(of_settings)
    if options.constants is not None:
        out[at.CONSTANTS] = checksums.total(checksums.terms(options.constants.view(torch.int64)))
    if options.token_temperature is not None:
        words = words + options.token_temperature.view(torch.int64)
    if options.token_checksum is not None:
        words = words + options.token_checksum.view(torch.int64) * checksums.MULTIPLIER
    out[at.TOKENS] = checksums.total(checksums.terms(words) * kept, of_shape)


def statistics(rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor) -> None:
    if width is not None:
        header(target, options.vocab_start, width, options, out)
        out = out[at.HEADER :]
    tokens, work = rows.logits.shape[:-1], at.working_dtype(rows.logits.dtype)
    out = out.view(*tokens, at.STATISTICS).zero_()
    out[..., at.PEAK].fill_(-math.inf)
    if options.with_predictions and not rows.logits.numel():
        out[..., at.TOP].fill_(-math.inf)
        out[..., at.LIKELIEST].fill_(math.inf)
    scales, columns = (
        token_scales(target, options).to(work).view(*tokens, 1),
        (target - options.vocab_start).view(*tokens, 1),
    )
    for block in blocks(rows.logits):
        stats, scale = out[block], scales[block]
        x = rows.logits[block].to(work)
        if options.with_predictions:
            stats[..., at.TOP], first = x.max(-1)
            stats[..., at.LIKELIEST] = first + options.vocab_start
        if rows.packed is not None:
            _pack(x, scale, options, rows.packed.codes[block], rows.packed.grid[block])
        y = capped(x, scale, options)
        if rows.left_out is not None:
            y = _without(y, rows.left_out.view(*tokens, -1)[block] - options.vocab_start)
        peak = y.amax(-1, keepdim=True)
        column, is_here = _safe(columns[block], y)
        stats[..., at.PEAK] = peak.squeeze(-1)
        stats[..., at.TARGET] = torch.where(is_here, y.gather(-1, column), 0).squeeze(-1)
        d = _distances(y, peak.masked_fill(peak == -math.inf, 0), scale, options)  # -inf minus -inf would be NaN
        if at.spreads(options):
            w = _weights(rows, block, work, options)
            stats[..., at.SPREAD] = -(d if w is None else (w * d).masked_fill_(w == 0, 0)).sum(-1)
            stats[..., at.MASS] = d.shape[-1] if w is None else w.sum(-1)
        exp = d.exp() if options.with_entropy else d.exp_()
        stats[..., at.SUM] = exp.sum(-1)
        if options.with_entropy:
            stats[..., at.MOMENT] = -_finite_(d).mul_(exp).sum(-1)


def _pack(x: Tensor, scale: Tensor, options: Options, codes: Tensor, grid: Tensor) -> None:
    origin, reach = x.amax(-1, keepdim=True), at.reach(options) / scale.double()
    origin = origin.minimum((reach / 2).float()) if options.softcap else origin
    origin, step = origin.masked_fill(origin == -math.inf, 0), (reach.sqrt() / at.LAST_CODE).float()
    torch.cat([origin, step], -1, out=grid)
    codes[:, : x.shape[-1]] = (origin - x).clamp_(min=0).sqrt_().div_(step).round_().clamp_(max=at.LAST_CODE)


def _unpacked(codes: Tensor, grid: Tensor) -> Tensor:
    """Return the logits that the fp32 ``codes`` stand for."""
    origin, step = grid.split(1, -1)
    return (origin - (codes * step).square_()).masked_fill_(codes == at.LAST_CODE, -math.inf)


def _without(y: Tensor, columns: Tensor) -> Tensor:
    """Return a copy of ``y[..., width]`` with -inf at ``columns[..., k]``. Columns out of range are ignored."""
    width = y.shape[-1]
    padded = torch.nn.functional.pad(y, (0, 1))
    return padded.scatter_(-1, columns.where((columns >= 0) & (columns < width), width), -math.inf)[..., :width]


def join(pieces: Tensor, options: Options, out: Tensor) -> None:
    shards, out = pieces.unbind(-1), out.view(-1, at.STATISTICS).zero_()
    peak = out[:, at.PEAK] = shards[at.PEAK].amax(0)
    unit = 1 if options.softcap else token_scales(peak, options)  # the factor on differences of peaks
    drop = ((peak - shards[at.PEAK]) * unit).masked_fill(shards[at.PEAK] == -math.inf, 0)
    shrink = torch.exp(-drop)
    out[:, at.SUM], out[:, at.TARGET] = (shrink * shards[at.SUM]).sum(0), shards[at.TARGET].sum(0)
    if at.spreads(options):
        out[:, at.SPREAD] = (shards[at.SPREAD] + shards[at.MASS] * drop).sum(0)
        out[:, at.MASS] = shards[at.MASS].sum(0)
    if options.with_entropy:
        out[:, at.MOMENT] = (shrink * shards[at.MOMENT] + shrink * drop * shards[at.SUM]).sum(0)
    if options.with_predictions:
        top = out[:, at.TOP] = shards[at.TOP].amax(0)
        out[:, at.LIKELIEST] = shards[at.LIKELIEST].where(shards[at.TOP] == top, math.inf).amin(0)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
    messages, ids = messages.view(ranks, -1), target.flatten()
    valid, classes = check_headers(messages[:, : at.HEADER], None, options)
    joined = out.new_empty(len(ids), at.STATISTICS)
    join(messages[:, at.HEADER :].view(ranks, len(ids), at.STATISTICS), options, joined)
    peak, total, at_target, spread, mass, moment, _, likeliest = joined.unbind(-1)
    kept, scale = kept_tokens(target, options), token_scales(target, options)
    unit = 1 if options.softcap else scale

    # The loss never forms lse = peak + log_sum: at large logits that sum would round log_sum away.
    log_sum, zero = total.log(), torch.zeros_like(total)
    weight = zero + 1
    if options.class_weight is not None and not options.soft:
        # Clamped, so that a bad id is reported from the headers and trips no device assert.
        weight = options.class_weight.take(ids.clamp(0, len(options.class_weight) - 1))
    loss = on_target = on_weight = depth = zero
    if not options.soft:
        on_target = weight * (1 - options.label_smoothing)
        loss = on_target * ((peak - at_target) * unit + log_sum)
    on_softmax = on_target
    if at.spreads(options):
        on_weight = zero + (1 if options.soft else options.label_smoothing / classes)
        loss = loss + on_weight * (spread + mass * log_sum)
        on_softmax = on_softmax + on_weight * mass
    if options.z_loss:
        lse = peak * unit + log_sum
        loss, on_softmax = loss + options.z_loss * lse * lse, on_softmax + 2 * options.z_loss * lse
    if options.with_entropy:
        depth = moment / total

    results = {
        at.LOSS: loss.where(kept, 0).where(valid, math.nan),
        at.WEIGHT: weight.where(kept, 0).where(valid, at.INVALID),
        at.ENTROPY: (log_sum + depth).where(kept, 0).where(valid, math.nan),
        at.KEPT: kept.double(),
        at.TARGET_ID: ids.double(),
        at.SCALE: scale,
        at.ROW_PEAK: peak,
        at.INVERSE_SUM: total.reciprocal().where(valid, math.nan),
        at.DEPTH: depth,
        at.PREDICTION: likeliest.where(kept, -1),
        at.ON_SOFTMAX: on_softmax,
        at.ON_TARGET: on_target,
        at.ON_WEIGHT: on_weight,
    }
    torch.stack([results[field] for field in range(at.RESULTS)], -1, out=out.view(-1, at.RESULTS))
    return valid


def total(parts: Tensor, length: int | None, options: Options, loss: Tensor, factor: Tensor) -> Valid:
    parts = parts.view(-1, parts.shape[-1])
    summed, weight = parts[:, at.LOSS].sum(), parts[:, at.WEIGHT].sum()
    factor.fill_(1)
    if options.reduction == "mean":
        summed = (summed / weight).where(weight != 0, math.nan)
        factor.copy_(weight.reciprocal().where(weight != 0, 0))
    loss.copy_(summed)
    if length is None:
        return True
    valid = check_headers(parts[:, -at.HEADER :], length, options)[0] & (weight != at.INVALID)
    loss.masked_fill_(~valid, math.nan)
    factor.masked_fill_(~valid, math.nan)
    return valid


def gradient(rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor) -> None:
    work, results = at.working_dtype(rows.logits.dtype), results.view(-1, at.RESULTS)
    per_row = (*rows.logits.shape[:-1], 1)
    coefficients = _coefficients(results, upstream).to(work).view(4, *per_row)
    peaks, scales = (results[:, field].to(work).view(per_row) for field in (at.ROW_PEAK, at.SCALE))
    columns = (results[:, at.TARGET_ID].long() - options.vocab_start).view(per_row)
    idle = (coefficients == 0).all(0)  # such a row gets zeros, whatever its logits
    any_idle = not idle.is_cpu or bool(idle.any())  # asking a GPU would be a host sync
    for block in blocks(rows.logits):
        on_exp, on_moment, on_target, on_weight = coefficients[:, *block]
        y = rows.logits[block].to(work)
        if rows.packed is not None:
            y = _unpacked(y, rows.packed.grid[block])
        if options.softcap:
            tanh = (y * scales[block]).div_(options.softcap).tanh_()
            y = tanh * options.softcap
        d = _distances(y, peaks[block], scales[block], options)
        if options.with_entropy:
            exp = d.exp()
            grad = _finite_(d).mul_(exp).mul_(on_moment).addcmul_(exp, on_exp)  # d times on_moment could overflow
        else:
            grad = d.exp_().mul_(on_exp)
        column, is_here = _safe(columns[block], y)
        grad.scatter_(-1, column, grad.gather(-1, column) - torch.where(is_here, on_target, 0))
        if at.spreads(options) and upstream is not None:
            w = _weights(rows, block, work, options)
            grad -= on_weight if w is None else on_weight * w
        if options.softcap and upstream is not None:
            grad *= (1 - tanh) * (1 + tanh)
        out[block] = grad.masked_fill_(idle[block], 0) if any_idle else grad


def _coefficients(results: Tensor, upstream: Upstream | None) -> Tensor:
    """Return each token's ``on_exp``, ``on_moment``, ``on_target`` and ``on_weight``, ``[4, tokens]``, for

        dlogits = exp(d) * (on_exp + on_moment * d) - on_target * [target] - on_weight * w

    ``d`` is a scaled logit minus its row's maximum, and ``w`` a class's weight in the smoothing or soft-label term.
    """
    field = results.unbind(1)
    zero = torch.zeros_like(field[at.SCALE])
    if upstream is None:
        return torch.stack([field[at.INVERSE_SUM], zero, zero, zero])
    scale, has_gradient = field[at.SCALE], field[at.KEPT] != 0
    if upstream.factor is not None:
        scale, has_gradient = scale * upstream.factor, has_gradient & (upstream.factor != 0)
    grad_loss, grad_entropy = scale * upstream.loss, zero if upstream.entropy is None else scale * upstream.entropy
    # The entropy's gradient is -p * (log p + entropy), in which the log of the sum cancels.
    on_exp = (grad_loss * field[at.ON_SOFTMAX] - grad_entropy * field[at.DEPTH]) * field[at.INVERSE_SUM]
    on_moment = -grad_entropy * field[at.INVERSE_SUM]
    coefficients = torch.stack([on_exp, on_moment, grad_loss * field[at.ON_TARGET], grad_loss * field[at.ON_WEIGHT]])
    return coefficients.where(has_gradient, 0)


def check_headers(headers: Tensor, length: int | None, options: Options) -> tuple[Tensor, Tensor]:
    """Return 0-d tensors that say whether all ranks' arguments are valid, and how many classes there are.

    ``headers[ranks, HEADER]`` summarises each rank's arguments. Their checksums must match, and their ranges must cover
    ``0:length``, or the classes if ``length`` is None. There is no host sync.
    """
    start, size, lowest, highest, temperature = headers[:, : at.SETTINGS].unbind(1)
    compared = headers[:, at.SETTINGS : at.HEADER if length is None else at.TOKENS]
    stop, covered = start + size, size.sum()
    classes = torch.full_like(covered, options.vocab_size) if options.vocab_size else covered
    valid = (lowest >= 0) & (highest < classes) & (temperature > 0) & (compared == compared[0]).all(1)
    valid &= (size == 0) | (start >= 0) & (stop <= covered)
    if length != 0:
        # Ranges that lie within their total size tile it exactly if each overlaps only itself.
        shared = (torch.minimum(stop, stop[:, None]) - torch.maximum(start, start[:, None])).clamp(min=0)
        valid &= shared.sum(0) == size
    valid &= classes <= covered if length is None else covered == length
    if length is None and options.class_weight is not None:
        valid &= (classes == len(options.class_weight)) | (covered == len(options.class_weight))
    return valid.all(), classes


def kept_tokens(target: Tensor, options: Options) -> Tensor:
    ids = target.flatten()
    return ids != options.ignore_index if options.ignores else torch.ones_like(ids, dtype=torch.bool)


def token_scales(target: Tensor, options: Options) -> Tensor:
    """Return 1 / temperature for each token, fp64 ``[tokens]``."""
    if options.token_temperature is not None:
        return options.token_temperature.reciprocal()
    return target.new_full((target.numel(),), 1 / options.temperature, dtype=torch.float64)


def capped(x: Tensor, scale: Tensor, options: Options) -> Tensor:
    """Return ``softcap * tanh(x * scale / softcap)``, or ``x`` itself if there is no soft cap."""
    return (x * scale).div_(options.softcap).tanh_().mul_(options.softcap) if options.softcap else x


def cap_derivative(y: Tensor, options: Options) -> Tensor:
    """Return the soft cap's derivative, ``1 - tanh^2``, from the capped logits ``y``. It is 0 at a padding's -inf."""
    tanh = (y / options.softcap).clamp_(min=-1)
    return (1 - tanh) * (1 + tanh)


def blocks(logits: Tensor) -> Iterator[Block]:
    """Yield indices that cut the logits' token axes into blocks of about ``CPU_BLOCK`` or ``GPU_BLOCK`` elements."""
    if not logits.numel():
        return
    inner, width = logits.shape[-2:]
    count = max(1, (CPU_BLOCK if logits.is_cpu else GPU_BLOCK) // width)
    outer_count = max(1, count // inner)
    outers = [(slice(a, a + outer_count),) for a in range(0, len(logits), outer_count)] if logits.ndim == 3 else [()]
    for outer in outers:
        for b in range(0, inner, count):
            yield *outer, slice(b, b + count)


def _distances(y: Tensor, peak: Tensor, scale: Tensor, options: Options) -> Tensor:
    has_temperature = options.token_temperature is not None or options.temperature != 1
    return (y - peak).mul_(scale) if has_temperature and not options.softcap else y - peak


def _weights(rows: Rows, block: Block, work: torch.dtype, options: Options) -> Tensor | None:
    """Return each class's weight in the smoothing or soft-label term for a block of rows, or None if all are 1."""
    class_weight = None if rows.class_weight is None else rows.class_weight.to(work)
    if rows.soft_labels is None:
        return class_weight
    smoothing = options.label_smoothing
    labels = rows.soft_labels[block].to(work) * (1 - smoothing) + smoothing / options.vocab_size
    return labels if class_weight is None else labels.mul_(class_weight)


def _safe(column: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Clamp each row's target column into this shard. Return it, and whether the target really is in the shard."""
    safe = column.clamp(0, y.shape[-1] - 1)
    return safe, safe == column


def _finite_(d: Tensor) -> Tensor:
    """Replace -inf with 0 in place, so that ``d * exp(d)`` is 0 on masked columns and not NaN."""
    return d.masked_fill_(d == -math.inf, 0)
