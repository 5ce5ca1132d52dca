"""The distillation kernels as custom ops. ``pair_interface.py`` defines the arithmetic."""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, headers, native_backend
from impls.kernels import pair_interface as at
from impls.kernels.interface import HEADER, Rows, Upstream
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options


@Op
def summarize_pair(student: Tensor, teacher: Tensor, target: Tensor, options: Options) -> Tensor:
    """Reduce both models' logits ``[..., width]`` to this rank's message: its header, then each token's statistics."""
    message = empty_message(target)
    kernels.write_header(target, options.vocab_start, student.shape[-1], options, message)
    write_statistics(student, teacher, target, options, message[HEADER:])
    return message


@summarize_pair.register_fake
def _(student: Tensor, teacher: Tensor, target: Tensor, options: Options) -> Tensor:
    return empty_message(target)


def empty_message(target: Tensor) -> Tensor:
    return target.new_empty(HEADER + target.numel() * at.STATISTICS, dtype=torch.float64)


def write_statistics(student: Tensor, teacher: Tensor, target: Tensor, options: Options, out: Tensor) -> None:
    rows = _as_rows(student, teacher, options)
    backends.load_pairs(options.backend, student.device).statistics(rows, target.contiguous(), options, out)


@Op
def finish_pair(messages: Tensor, target: Tensor, options: Options) -> Tensor:
    """Merge all ranks' messages into each token's results ``[..., RESULTS]``. A bad header raises, or gives NaN."""
    results, ranks = _empty_results(messages, target), len(messages) // (HEADER + target.numel() * at.STATISTICS)
    backend = backends.load_pairs(options.backend, target.device)
    if not backend.finish(messages, ranks, target.contiguous(), options, results) and options.raises:
        headers.check(messages.view(ranks, -1)[:, :HEADER].tolist(), None, options)
    return results


@finish_pair.register_fake
def _empty_results(messages: Tensor, target: Tensor, *others: object) -> Tensor:
    return messages.new_empty(*target.shape, at.RESULTS)


@Op
def mixture(student: Tensor, teacher: Tensor, results: Tensor, options: Options) -> Tensor:
    """Compute this shard's part of the JSD and of its gradient's centre, ``[tokens * 2]``, for a second all-gather."""
    message = empty_mixture(results)
    write_mixture(student, teacher, results, options, message)
    return message


@mixture.register_fake
def _(student: Tensor, teacher: Tensor, results: Tensor, options: Options) -> Tensor:
    return empty_mixture(results)


def empty_mixture(results: Tensor) -> Tensor:
    return results.new_empty(results.numel() // at.RESULTS * 2)


def write_mixture(student: Tensor, teacher: Tensor, results: Tensor, options: Options, out: Tensor) -> None:
    rows = _as_rows(student, teacher, options)
    backends.load_pairs(options.backend, student.device).mixture(rows, results, options, out)


@Op
def with_mixture(results: Tensor, messages: Tensor, ranks: int) -> Tensor:
    """Add all ranks' ``mixture`` messages into a copy of the results ``[..., RESULTS]``, which completes the JSD."""
    results = results.clone(memory_format=torch.contiguous_format)
    results[..., at.LOSS :: at.CENTRE - at.LOSS].add_(messages.view(ranks, *results.shape[:-1], 2).sum(0))
    return results


@with_mixture.register_fake
def _(results: Tensor, messages: Tensor, ranks: int) -> Tensor:
    return results.new_empty(results.shape)


@Op
def pair_gradient(
    student: Tensor, teacher: Tensor, results: Tensor, grad_loss: Tensor, factor: Tensor | None, options: Options
) -> Tensor:
    """Compute the gradient of the student's logits, ``[..., width]``, as a new tensor."""
    out = torch.empty_like(student, memory_format=torch.contiguous_format)
    native_backend.prefer_huge_pages(out)
    write_gradient(student, teacher, results, Upstream(grad_loss, None, factor), options, out)
    return out


@pair_gradient.register_fake
def _(student: Tensor, *others: object) -> Tensor:
    return student.new_empty(student.shape)


def write_gradient(
    student: Tensor, teacher: Tensor, results: Tensor, upstream: Upstream, options: Options, out: Tensor
) -> None:
    rows = _as_rows(student, teacher, options)
    check_memory("the upstream gradient", upstream.loss)
    if (real := kernels.real_columns(out, rows)).numel():
        backends.load_pairs(options.backend, student.device).gradient(rows, results, upstream, options, real)


def _as_rows(student: Tensor, teacher: Tensor, options: Options) -> Rows:
    check_memory("the teacher", teacher)
    return kernels.as_rows(student, teacher, options)
