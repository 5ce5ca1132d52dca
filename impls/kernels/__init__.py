"""The row kernels as ``torch.library`` ops, for logits of any shape and strides on any back end.

Arguments are as in ``interface.Rows``, with the tokens' own shape in place of ``[A, B]``. ``weights`` is
``[V]`` or shaped as the logits. Only the first ``real`` columns count: the rest are padding.
"""

import math

import torch
from torch import Tensor

from impls.kernels import backends
from impls.kernels.interface import PEAK, Rows, planes, working_dtype
from impls.library import Op, check_memory


@Op
def row_stats(
    logits: Tensor,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
) -> Tensor:
    """The statistics ``[planes, ...]`` of ``logits[..., V]``, in fp64."""
    kernels = backends.load(backend, logits.device)
    stats = logits.new_empty((planes(spread, moment), *column.shape), dtype=torch.float64)
    if real == 0 or column.numel() == 0:
        stats.zero_()[PEAK] = -math.inf
        return stats
    rows = _as_rows(logits, column, weights, inverse_temperature, real, softcap, spread, moment)
    kernels.row_stats(rows, stats.view(-1, *rows.column.shape))
    return stats


@row_stats.register_fake
def _(
    logits: Tensor,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
) -> Tensor:
    return logits.new_empty((planes(spread, moment), *column.shape), dtype=torch.float64)


def gradient(
    logits: Tensor,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
    peak: Tensor,
    coefficients: Tensor,
    chain: bool,
    *,
    overwrite: bool,
) -> Tensor:
    """``row_grad``, written over the logits if ``overwrite`` is set and their layout allows it."""
    overwrite = overwrite and _can_overwrite(logits)
    out = logits.detach() if overwrite else logits.new_empty(logits.shape)
    if real and column.numel():
        rows = _as_rows(logits, column, weights, inverse_temperature, real, softcap, spread, moment)
        shape, work = rows.column.shape, working_dtype(logits.dtype)
        backends.load(backend, logits.device).row_grad(
            rows,
            peak.to(work).reshape(shape).contiguous(),
            coefficients.to(work).reshape(4, *shape).contiguous(),
            _real(out.view(*shape, -1), real),
            chain,
        )
    if real < logits.shape[-1]:
        out[..., real:].zero_()
    if overwrite:
        # Autograd doesn't see a kernel's writes. Now whoever else saved the logits raises.
        torch.autograd.graph.increment_version(out)
    return out


@Op
def row_grad(
    logits: Tensor,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
    peak: Tensor,
    coefficients: Tensor,
    chain: bool,
) -> Tensor:
    """A new tensor like the logits, from ``peak[...]`` and ``coefficients[4, ...]``; 0 on the padding."""
    rows = (logits, column, weights, inverse_temperature, real, softcap, spread, moment)
    return gradient(*rows, backend, peak, coefficients, chain, overwrite=False)


@row_grad.register_fake
def _(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _as_rows(
    logits: Tensor,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
) -> Rows:
    check_memory("the logits", logits)
    check_memory("the soft labels or class weights", weights)
    shape = _row_axes(logits) or (1, column.numel())
    if weights is not None:
        weights = _real(weights.expand(logits.shape).reshape(*shape, -1), real)
    if inverse_temperature is not None:
        inverse_temperature = inverse_temperature.to(working_dtype(logits.dtype)).reshape(shape).contiguous()
    logits = _real(logits.reshape(*shape, -1), real)
    return Rows(logits, column.reshape(shape).contiguous(), weights, inverse_temperature, softcap, spread, moment)


def _real(tensor: Tensor, real: int) -> Tensor:
    return tensor if real == tensor.shape[-1] else tensor[..., :real]


def _row_axes(logits: Tensor) -> tuple[int, int] | None:
    """The sizes ``(A, B)`` as which the token axes can be viewed, or None if they take a copy."""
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
    outer, inner = [1, 1, *sizes][-2:]
    return (outer, inner) if len(sizes) <= 2 else None


def _can_overwrite(logits: Tensor) -> bool:
    """Whether the kernels see these very elements, and no two of them share an address."""
    reach = 0
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return _row_axes(logits) is not None
