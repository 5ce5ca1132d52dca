"""The kernels in ``native.c``, called through ctypes. They compute in fp32, so fp64 goes to torch ops."""

import ctypes
import functools
import importlib.util
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from impls.kernels import torch_backend
from impls.kernels.interface import Rows

INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_HUGE_OUTPUT = 4 << 20


class _Strided(ctypes.Structure):
    _fields_ = [("data", c_void_p), *((name, c_int64) for name in ("dtype", "outer", "inner", "step"))]


class _Job(ctypes.Structure):
    _fields_ = [
        *((name, _Strided) for name in ("logits", "weights", "out")),
        *((name, c_void_p) for name in ("column", "inverse_temperature", "peak", "coefficients", "stats")),
        ("softcap", c_double),
        *((name, c_int64) for name in ("rows", "inner", "width", "spread", "moment", "chain", "threads", "isa")),
    ]


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if the package was installed without a compiler."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    try:
        loaded = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None
    if loaded is not None:
        loaded.prefer_huge_pages.argtypes = [c_void_p, c_int64]
    return loaded


def instruction_set() -> int:
    """The widest one that this CPU has, as an index of ``INSTRUCTION_SETS``."""
    return _library().best_isa()


def row_stats(rows: Rows, out: Tensor) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.row_stats(rows, out)
    _run(rows, stats=out.data_ptr())


def row_grad(rows: Rows, peak: Tensor, coefficients: Tensor, out: Tensor, chain: bool) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.row_grad(rows, peak, coefficients, out, chain)
    if out.data_ptr() != rows.logits.data_ptr():
        prefer_huge_pages(out)
    _run(rows, peak=peak.data_ptr(), coefficients=coefficients.data_ptr(), out=_strided(out), chain=chain)


def prefer_huge_pages(fresh: Tensor) -> None:
    """A hint for a CPU tensor that has not been written to yet."""
    if fresh.is_cpu and fresh.nbytes >= _HUGE_OUTPUT and library() is not None:
        storage = fresh.untyped_storage()
        _library().prefer_huge_pages(storage.data_ptr(), storage.nbytes())


def _library() -> ctypes.CDLL:
    loaded = library()
    assert loaded is not None
    return loaded


def _strided(tensor: Tensor) -> _Strided:
    return _Strided(tensor.data_ptr(), _DTYPES[tensor.dtype], *tensor.stride())


def _run(rows: Rows, **fields: object) -> None:
    outer, inner, width = rows.logits.shape
    weights = rows.weights
    if weights is not None:
        if weights.dtype not in _DTYPES:  # class weights are one row, broadcast: convert only that
            row = weights[:1, :1] if weights.stride()[:2] == (0, 0) else weights
            weights = row.float().expand(weights.shape)
        fields["weights"] = _strided(weights)
    job = _Job(
        logits=_strided(rows.logits),
        column=rows.column.data_ptr(),
        inverse_temperature=None if rows.inverse_temperature is None else rows.inverse_temperature.data_ptr(),
        softcap=rows.softcap or 0,
        rows=outer * inner,
        inner=inner,
        width=width,
        spread=rows.spread,
        moment=rows.moment,
        threads=torch.get_num_threads(),
        isa=instruction_set(),
        **fields,
    )
    _library().run(ctypes.byref(job))
