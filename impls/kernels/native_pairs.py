"""The distillation kernels in ``native.c``. They compute rows in fp32, so fp64 logits use torch ops."""

import torch
from torch import Tensor

from impls.kernels import native_backend as native
from impls.kernels import torch_pairs
from impls.kernels.interface import Rows, Upstream
from impls.kernels.options import Options


def statistics(rows: Rows, target: Tensor, options: Options, out: Tensor) -> None:
    if _is_wide(rows):
        return torch_pairs.statistics(rows, target, options, out)
    native.loaded().impls_pair_statistics(native.statistics_job(rows, target, None, options, out))


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
    return bool(native.loaded().impls_pair_finish(native.finish_job(messages, ranks, target, options, out)))


def mixture(rows: Rows, results: Tensor, options: Options, out: Tensor) -> None:
    if _is_wide(rows):
        return torch_pairs.mixture(rows, results, options, out)
    native.loaded().impls_pair_mixture(native.gradient_job(rows, results, None, options, out.view(-1, 2)))


def gradient(rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor) -> None:
    if _is_wide(rows):
        return torch_pairs.gradient(rows, results, upstream, options, out)
    native.loaded().impls_pair_gradient(native.gradient_job(rows, results, upstream, options, out))


def _is_wide(rows: Rows) -> bool:
    return any(side is not None and side.dtype == torch.float64 for side in (rows.logits, rows.soft_labels))
