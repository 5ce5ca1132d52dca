"""The C kernels for k of a linear head's logits per token. They sum in fp32, so fp64 input uses torch ops."""

import struct

import torch
from torch import Tensor

from impls.kernels import native_backend as native
from impls.kernels import torch_sparse

_JOB = struct.Struct("P4qP4qPPP5q")  # a SparseJob of native.h


def products(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    if out.dtype == torch.float64:
        return torch_sparse.products(hidden, weight, columns, out)
    native.loaded().impls_products(_job(weight, hidden, columns, out, None, columns.shape[1]))


def weighted_rows(source: Tensor, rows: Tensor, factors: Tensor, starts: Tensor, out: Tensor) -> None:
    if factors.dtype == torch.float64:
        return torch_sparse.weighted_rows(source, rows, factors, starts, out)
    native.loaded().impls_weighted_rows(_job(source, out, rows, factors, starts, len(rows) // len(out)))


def _job(gathered: Tensor, in_order: Tensor, indices: Tensor, values: Tensor, starts: Tensor | None, k: int) -> bytes:
    pointers = indices.data_ptr(), values.data_ptr(), 0 if starts is None else starts.data_ptr()
    sizes = *in_order.shape, k, torch.get_num_threads(), native.instruction_set()
    return _JOB.pack(*native.strided(gathered), *native.strided(in_order), *pointers, *sizes)
