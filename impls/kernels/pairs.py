"""The distillation kernels as custom ops. ``pair_interface.py`` defines the arithmetic."""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, headers, native_backend
from impls.kernels import pair_interface as at
from impls.kernels.interface import HEADER, Rows, Upstream
from impls.kernels.library import Op, check_memory, shape_preserving_op
from impls.kernels.options import Options


@Op
def summarize_pair(student: Tensor, teacher: Tensor, target: Tensor, options: Options) -> Tensor:
    """Reduce both models' logits ``[..., width]`` to the flat fp64 buffer that this rank all-gathers.

    The buffer holds HEADER numbers for checking this rank's arguments, then each token's STATISTICS softmax maxima and
    sums on this vocabulary shard.
    """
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
    """Merge all shards' maxima and sums into each token's divergence and normalisers, ``[..., RESULTS]``.

    ``messages`` is every rank's ``summarize_pair``, end to end. The JSD is left at 0, for ``with_mixture`` to complete.
    Bad input is treated as in ``kernels.finish``.
    """
    results, ranks = _empty_results(messages, target), len(messages) // (HEADER + target.numel() * at.STATISTICS)
    backend = backends.load_pairs(options.backend, target.device)
    headers.require_valid(
        backend.finish(messages, ranks, target.contiguous(), options, results), messages, ranks, options
    )
    return results


@finish_pair.register_fake
def _empty_results(messages: Tensor, target: Tensor, *others: object) -> Tensor:
    return messages.new_empty(*target.shape, at.RESULTS)


@Op
def mixture(student: Tensor, teacher: Tensor, results: Tensor, options: Options) -> Tensor:
    """Return this vocabulary shard's part of two sums for each token, ``[tokens * 2]``, for an all-gather.

    The sums are the JSD and the term that its gradient subtracts (``CENTRE``). ``results``, from ``finish_pair``, holds
    both models' whole-vocabulary softmax normalisers.
    """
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


@shape_preserving_op
def with_mixture(results: Tensor, messages: Tensor, ranks: int) -> Tensor:
    """Return a copy of ``results`` with every rank's part of the JSD, and of a sum for its gradient, added in.

    ``results[..., RESULTS]`` holds each token's loss and what backward needs. ``messages[ranks * tokens * 2]`` is the
    all-gathered output of ``mixture``, which is added to the ``LOSS`` and ``CENTRE`` columns.
    """
    results = results.clone(memory_format=torch.contiguous_format)
    results[..., at.LOSS :: at.CENTRE - at.LOSS].add_(messages.view(ranks, *results.shape[:-1], 2).sum(0))
    return results


@shape_preserving_op
def pair_gradient(
    student: Tensor, teacher: Tensor, results: Tensor, grad_loss: Tensor, factor: Tensor | None, options: Options
) -> Tensor:
    """Compute the gradient of the student's logits, ``[..., width]``, as a new tensor."""
    out = torch.empty_like(student, memory_format=torch.contiguous_format)
    native_backend.prefer_huge_pages(out)
    write_gradient(student, teacher, results, Upstream(grad_loss, None, factor), options, out)
    return out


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
