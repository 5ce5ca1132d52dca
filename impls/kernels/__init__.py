"""The kernels of ``interface.py`` as ops, for logits of any shape and strides on any back end.

``target`` is int64, in the tokens' shape. Each ``write_`` function is an op's work, for a caller
that is inside an op and has a place for the result.
"""

import torch
from torch import Tensor

from impls.kernels import backends, headers, native_backend, torch_internals
from impls.kernels.interface import HEADER, LOSS, RESULTS, Rows, Upstream, spreads, statistics_count
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options


@Op
def summarize(logits: Tensor, soft_labels: Tensor | None, target: Tensor, options: Options) -> Tensor:
    """This rank's message: its header, and the statistics of its part of each row."""
    message = empty_message(target, options)
    write_statistics(logits, soft_labels, target, logits.shape[-1], options, message)
    return message


@summarize.register_fake
def _(logits: Tensor, soft_labels: Tensor | None, target: Tensor, options: Options) -> Tensor:
    return empty_message(target, options)


def empty_message(target: Tensor, options: Options) -> Tensor:
    return target.new_empty(HEADER + target.numel() * statistics_count(options), dtype=torch.float64)


def write_header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    backends.load(options.backend, target.device).header(target.contiguous(), start, size, options, out)


def write_statistics(
    logits: Tensor, soft_labels: Tensor | None, target: Tensor, width: int | None, options: Options, out: Tensor
) -> None:
    check_memory("the target", target)
    rows = as_rows(logits, soft_labels, options)
    backends.load(options.backend, logits.device).statistics(rows, target.contiguous(), width, options, out)


@Op
def finish(messages: Tensor, target: Tensor, may_raise: bool, options: Options) -> Tensor:
    """Each token's results, ``[..., RESULTS]``, from all ranks' messages. A bad header raises, or makes them NaN."""
    results = empty_results(target)
    write_results(messages, target, may_raise, options, results)
    return results


@finish.register_fake
def _(messages: Tensor, target: Tensor, may_raise: bool, options: Options) -> Tensor:
    return empty_results(target)


def empty_results(target: Tensor) -> Tensor:
    return target.new_empty(*target.shape, RESULTS, dtype=torch.float64)


def write_results(messages: Tensor, target: Tensor, may_raise: bool, options: Options, out: Tensor) -> None:
    ranks = messages.numel() // (HEADER + target.numel() * statistics_count(options))
    known_valid = backends.load(options.backend, target.device).finish(
        messages, ranks, target.contiguous(), options, out
    )
    if may_raise and not known_valid:
        headers.check(messages.view(ranks, -1)[:, :HEADER].tolist(), None, options)


@Op
def total(parts: Tensor, length: int | None, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor]:
    """The mean or sum of the tokens' results, or of the ranks' with their headers, and the factor on the sum."""
    if length is not None and options.raises:
        headers.check(parts[:, -HEADER:].tolist(), length, options)
    loss, factor = parts.new_empty((), dtype=dtype), parts.new_empty(())
    backends.load(options.backend, parts.device).total(parts, length, options, loss, factor)
    return loss, factor


@total.register_fake
def _(parts: Tensor, length: int | None, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor]:
    return parts.new_empty((), dtype=dtype), parts.new_empty(())


def reduce(results: Tensor, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor | None]:
    """The loss of tokens that are all on this rank, and any factor on its upstream gradient."""
    if options.reduction == "none":
        return results[..., LOSS].to(dtype, copy=True, memory_format=torch.contiguous_format), None
    return total(results, None, dtype, options)


def fit_one_call(logits: Tensor, target: Tensor, options: Options) -> bool:
    """Whether ``in_one_call`` can take the place of ``summarize``, ``finish`` and ``total``."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and logits.dtype != torch.float64
        and torch_internals.are_plain((logits, target, options.class_weight, options.token_temperature))
        and backends.load(options.backend, logits.device) is native_backend
    )


def in_one_call(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The results, loss and factor of whole rows. On small logits, Python between the kernels is most of the time."""
    check_memory("the target", target)
    results = empty_results(target)
    loss, factor = logits.new_empty((), dtype=torch.float32), results.new_empty(())
    rows = as_rows(logits, None, options)
    if not native_backend.forward(rows, target, logits.size(-1), options, results, loss, factor) and options.raises:
        headers.check([summarize(logits, None, target, options)[:HEADER].tolist()], None, options)
    return results, loss, factor


@Op
def scaled(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """``(values * factor).to(dtype)`` for a scalar factor: on a GPU, in one launch and with no temporary."""
    out = values.new_empty(values.shape, dtype=dtype)
    native_backend.prefer_huge_pages(out)
    return torch.mul(values, factor, out=out)


@scaled.register_fake
def _(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@Op
def gradient(
    logits: Tensor,
    soft_labels: Tensor | None,
    results: Tensor,
    grad_loss: Tensor | None,
    grad_entropy: Tensor | None,
    factor: Tensor | None,
    options: Options,
) -> Tensor:
    """The logits' gradient as a new tensor, or with no ``grad_loss`` their softmax. See ``Upstream``."""
    out = torch.empty_like(logits, memory_format=torch.contiguous_format)
    native_backend.prefer_huge_pages(out)
    upstream = None if grad_loss is None else Upstream(grad_loss, grad_entropy, factor)
    write_gradient(logits, soft_labels, results, upstream, options, out)
    return out


@gradient.register_fake
def _(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(logits.shape)


def gradient_in_place(logits: Tensor, results: Tensor, upstream: Upstream, options: Options) -> Tensor:
    """``gradient``, written over the logits where that can be done. A compiler plans its own buffers."""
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
) -> None:
    rows = as_rows(logits, soft_labels, options)
    if rows.logits is not logits:
        out = real_columns(out, rows)
    if upstream is not None:
        check_memory("the upstream gradient", upstream.loss)
    if out.numel():
        backends.load(options.backend, logits.device).gradient(rows, results, upstream, options, out)


def real_columns(out: Tensor, rows: Rows) -> Tensor:
    """The part of a gradient that is shaped as the rows. Its padding gets zeros."""
    real = rows.logits.shape[-1]
    if real < out.shape[-1]:
        out[..., real:].zero_()
    return out.view(*rows.logits.shape[:-1], out.shape[-1])[..., :real]


def as_rows(logits: Tensor, soft_labels: Tensor | None, options: Options) -> Rows:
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
    """The one or two sizes as which the token axes can be viewed, or None if they take a copy."""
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
    """Whether the kernels see these very elements, and no two of them share an address."""
    reach = 0
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return _token_axes(logits) is not None
