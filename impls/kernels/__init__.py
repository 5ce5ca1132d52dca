"""The cross-entropy kernels as custom ops, for logits of any shape and strides on any back end.

``interface.py`` defines the arithmetic. A rank all-gathers a *message*: a *header* that describes its arguments, then
each token's softmax *statistics*. Merged, they give each token's *results*: its loss and what backward needs.
``target`` is int64, with one class id for each token. Each ``write_`` function does an op's work into a buffer that its
caller provides.
"""

import torch
from torch import Tensor

from impls.kernels import backends, headers, native_backend, torch_internals
from impls.kernels.interface import (
    HEADER,
    KEPT,
    LOSS,
    ON_SOFTMAX,
    PREDICTION,
    RESULTS,
    STATISTICS,
    WEIGHT,
    Packed,
    Rows,
    Upstream,
    spreads,
)
from impls.kernels.library import Op, check_memory, shape_preserving_op
from impls.kernels.options import Options


@Op
def summarize(logits: Tensor, soft_labels: Tensor | None, target: Tensor, options: Options) -> Tensor:
    """Reduce this rank's logits ``[..., width]`` to the flat fp64 buffer that it all-gathers.

    The buffer holds HEADER numbers for checking this rank's arguments, then each token's softmax statistics (maximum,
    sum of exponentials, target logit and any others) on this vocabulary shard.
    """
    message = empty_message(target)
    write_statistics(logits, soft_labels, target, logits.shape[-1], options, message)
    return message


@summarize.register_fake
def _(logits: Tensor, soft_labels: Tensor | None, target: Tensor, options: Options) -> Tensor:
    return empty_message(target)


def empty_message(target: Tensor) -> Tensor:
    return target.new_empty(message_size(target), dtype=torch.float64)


def message_size(target: Tensor) -> int:
    return HEADER + target.numel() * STATISTICS


def write_header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    backends.load(options.backend, target.device).header(target.contiguous(), start, size, options, out)


def write_statistics(
    logits: Tensor,
    soft_labels: Tensor | None,
    target: Tensor,
    width: int | None,
    options: Options,
    out: Tensor,
    packed: Packed | None = None,
) -> None:
    check_memory("the target", target)
    rows = as_rows(logits, soft_labels, options)._replace(packed=packed)
    backends.load(options.backend, logits.device).statistics(rows, target.contiguous(), width, options, out)


def write_joined(pieces: Tensor, options: Options, out: Tensor) -> None:
    """Merge the statistics of several ranges of classes, ``[ranges, tokens * STATISTICS]``, into those of all."""
    backends.load(options.backend, out.device).join(
        pieces.unflatten(1, (len(out) // STATISTICS, STATISTICS)), options, out
    )


@Op
def finish(messages: Tensor, target: Tensor, options: Options) -> Tensor:
    """Merge all shards' softmax statistics into each token's loss and gradient coefficients, ``[..., RESULTS]``.

    ``messages`` is every rank's output of ``summarize``, end to end. Bad input is an error if
    ``options.raises``, and otherwise makes the loss NaN and the weight ``INVALID``.
    """
    results = empty_results(target)
    write_results(messages, target, options, results)
    return results


@finish.register_fake
def _(messages: Tensor, target: Tensor, options: Options) -> Tensor:
    return empty_results(target)


def empty_results(target: Tensor) -> Tensor:
    return target.new_empty(*target.shape, RESULTS, dtype=torch.float64)


def write_results(
    messages: Tensor, target: Tensor, options: Options, out: Tensor, words: headers.Words = headers.TARGET
) -> None:
    ranks = messages.numel() // message_size(target)
    valid = backends.load(options.backend, target.device).finish(messages, ranks, target.contiguous(), options, out)
    headers.require_valid(valid, messages, ranks, options, words)
    by_token = out.view(-1, RESULTS)
    if options.token_weight is not None:
        weight = options.token_weight.where(by_token[:, KEPT] != 0, 1).unsqueeze(-1)  # an ignored token's may be NaN
        for fields in (slice(LOSS, LOSS + 1), slice(ON_SOFTMAX, RESULTS)):
            by_token[:, fields].mul_(weight)
    if options.token_count is not None:
        by_token[:, WEIGHT].mul_(options.token_count)


def predictions(results: Tensor) -> Tensor:
    """Return each token's likeliest class, int64 ``[...]``, from ``results[..., RESULTS]``. With a NaN it is any."""
    return results[..., PREDICTION].nan_to_num(posinf=0).long().contiguous()


@Op
def total(parts: Tensor, length: int | None, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor]:
    """Take the mean or sum of the losses in ``parts[..., n]``, whose rows each start with a loss and its weight.

    Returns the loss, and the fp64 factor that the sum was multiplied by. With a sequence ``length``, each row is one
    rank's, and ends with its header, which is checked too.
    """
    loss, factor = parts.new_empty((), dtype=dtype), parts.new_empty(())
    valid = backends.load(options.backend, parts.device).total(parts, length, options, loss, factor)
    if length is not None and options.raises and valid is not True:
        if not options.checks_on_host:
            headers.assert_on_device(valid)
        elif not valid:
            headers.check(parts[:, -HEADER:].tolist(), length, options)
            raise ValueError("the ranks that share the classes must hold the same target and temperature, but differ")
    return loss, factor


@total.register_fake
def _(parts: Tensor, length: int | None, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor]:
    return parts.new_empty((), dtype=dtype), parts.new_empty(())


def reduce(results: Tensor, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor | None]:
    """Apply ``options.reduction`` to this rank's token losses, the first column of ``results[..., n]``.

    Returns the loss, and the factor by which backward must multiply ``grad_loss``, or None for the reduction "none".
    """
    if options.reduction == "none":
        return results[..., LOSS].to(dtype, copy=True, memory_format=torch.contiguous_format), None
    return total(results, None, dtype, options)


@Op
def scaled(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute ``(values * factor).to(dtype)`` for a scalar factor: on a GPU, in one launch with no temporary."""
    out = values.new_empty(values.shape, dtype=dtype)
    native_backend.prefer_huge_pages(out)
    return torch.mul(values, factor, out=out)


@scaled.register_fake
def _(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@shape_preserving_op
def gradient(
    logits: Tensor,
    soft_labels: Tensor | None,
    results: Tensor,
    grad_loss: Tensor | None,
    grad_entropy: Tensor | None,
    factor: Tensor | None,
    options: Options,
) -> Tensor:
    """Compute the logits' gradient ``[..., width]`` as a new tensor, or their softmax if ``grad_loss`` is None."""
    out = torch.empty_like(logits, memory_format=torch.contiguous_format)
    native_backend.prefer_huge_pages(out)
    upstream = None if grad_loss is None else Upstream(grad_loss, grad_entropy, factor)
    write_gradient(logits, soft_labels, results, upstream, options, out)
    return out


def gradient_in_place(logits: Tensor, results: Tensor, upstream: Upstream, options: Options) -> Tensor:
    """Write the logits' gradient over the logits, or into a new tensor if compiling or if their memory overlaps."""
    tensors = (logits, results, *upstream, options.class_weight)
    if torch.compiler.is_compiling() or not torch_internals.are_plain(tensors) or not _can_overwrite(logits):
        return gradient(logits, None, results, *upstream, options)
    out = logits.detach()
    write_gradient(logits, None, results, upstream, options, out)
    # Autograd doesn't see a kernel's writes. Now whoever else saved the logits raises.
    torch.autograd.graph.increment_version(out)
    return out


def write_gradient(
    logits: Tensor,
    soft_labels: Tensor | None,
    results: Tensor,
    upstream: Upstream | None,
    options: Options,
    out: Tensor,
    packed: Packed | None = None,
) -> None:
    rows = as_rows(logits, soft_labels, options)._replace(packed=packed)
    if rows.logits is not logits:
        out = real_columns(out, rows)
    if upstream is not None:
        check_memory("the upstream gradient", upstream.loss)
    if out.numel():
        backends.load(options.backend, logits.device).gradient(rows, results, upstream, options, out)


def real_columns(out: Tensor, rows: Rows) -> Tensor:
    """Zero the padding columns of the gradient ``out``, and return a view of the rest, shaped as ``rows.logits``."""
    real = rows.logits.shape[-1]
    if real < out.shape[-1]:
        out[..., real:].zero_()
    return out.view(*rows.logits.shape[:-1], out.shape[-1])[..., :real]


def as_rows(logits: Tensor, soft_labels: Tensor | None, options: Options) -> Rows:
    """View logits ``[..., width]`` as the kernels take them: with one or two token axes, and no padding columns."""
    check_memory("the logits", logits)
    if soft_labels is not None:
        check_memory("the soft labels", soft_labels)
    *tokens, width = logits.shape
    if len(tokens) not in (1, 2):
        logits = logits.reshape(*_token_axes(logits) or [logits.shape[:-1].numel()], width)
        soft_labels = None if soft_labels is None else soft_labels.reshape(logits.shape)
    start = options.vocab_start
    if options.vocab_size and options.vocab_size - start < width:
        width = max(0, options.vocab_size - start)
        logits, soft_labels = logits[..., :width], None if soft_labels is None else soft_labels[..., :width]
    # Where the shard reaches past the weights, the call is bad, and the headers will say so.
    weights = options.class_weight
    fits = weights is not None and spreads(options) and 0 <= start <= len(weights) - width
    return Rows(logits, soft_labels, weights[start : start + width] if weights is not None and fits else None)


def _token_axes(logits: Tensor) -> list[int] | None:
    """Return the sizes of one or two axes that the token axes can be viewed as, or None if that takes a copy."""
    sizes: list[int] = []
    previous = None
    for size, stride in zip(logits.shape[:-1], logits.stride(), strict=False):
        if size == 1:
            continue
        if previous == size * stride:
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = stride
    return (sizes or [1]) if len(sizes) <= 2 else None


def _can_overwrite(logits: Tensor) -> bool:
    """Return whether the kernels can write to the logits: no copy is needed, and no two elements share memory."""
    reach = 0
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return _token_axes(logits) is not None
