"""The kernels in ``native.c``, called through ctypes. They compute in fp32, so fp64 goes to torch ops."""

import ctypes
import functools
import importlib.util
import struct

import torch
from torch import Tensor

from impls.kernels import torch_backend
from impls.kernels.interface import Rows

INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_HUGE_OUTPUT = 4 << 20
# `Job` in native.c: three strided tensors, five pointers, the soft cap, and eight integers.
_JOB = struct.Struct("P4q" * 3 + "5P" + "d" + "8q")
_ABSENT = (0,) * 5


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if the package was installed without a compiler."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    try:
        loaded = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None
    if loaded is not None:
        loaded.prefer_huge_pages.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    return loaded


@functools.cache
def instruction_set() -> int:
    """The widest one that this CPU has, as an index of ``INSTRUCTION_SETS``."""
    return _library().best_isa()


def row_stats(rows: Rows, out: Tensor) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.row_stats(rows, out)
    _run(rows, stats=out)


def row_grad(rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.row_grad(rows, peak, coefficients, out, chain)
    if out.data_ptr() != rows.logits.data_ptr():
        prefer_huge_pages(out)
    _run(rows, peak=peak, coefficients=coefficients, out=out, chain=chain)


def prefer_huge_pages(fresh: Tensor) -> None:
    """A hint for a CPU tensor that has not been written to yet."""
    if fresh.device.type == "cpu" and fresh.nbytes >= _HUGE_OUTPUT and library() is not None:
        storage = fresh.untyped_storage()
        _library().prefer_huge_pages(storage.data_ptr(), storage.nbytes())


def _library() -> ctypes.CDLL:
    loaded = library()
    assert loaded is not None
    return loaded


def _strided(tensor: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), _DTYPES[tensor.dtype], *tensor.stride())


def _run(
    rows: Rows,
    stats: Tensor | None = None,
    peak: Tensor | None = None,
    coefficients: Tensor | None = None,
    out: Tensor | None = None,
    chain: bool = False,
) -> None:
    outer, inner, width = rows.logits.shape
    weights = rows.weights
    if weights is not None and weights.dtype not in _DTYPES:
        distinct = weights[:1, :1] if weights.stride()[:2] == (0, 0) else weights  # class weights are one row
        weights = distinct.float().expand(weights.shape)
    pointers = (rows.column, rows.inverse_temperature, peak, coefficients, stats)
    job = _JOB.pack(
        *(*_strided(rows.logits), *_strided(weights), *_strided(out)),
        *(0 if tensor is None else tensor.data_ptr() for tensor in pointers),
        rows.softcap or 0,
        *(outer * inner, inner, width, rows.spread, rows.moment, chain, torch.get_num_threads(), instruction_set()),
    )
    _library().run(job)
