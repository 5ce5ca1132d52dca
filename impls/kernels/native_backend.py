"""The C kernels in ``native.c``, called through ctypes. They compute rows in fp32, so fp64 logits use torch ops."""

import ctypes
import functools
import importlib.util
import struct
import warnings

import torch
from torch import Tensor

from impls.kernels import checksums, torch_backend
from impls.kernels.interface import CODES, Rows, Upstream, reach, row_strides
from impls.kernels.options import Options

INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3, CODES: 4}
_REDUCTIONS = {"sum": 0, "mean": 1, "none": 2}
_FP64_BYTES = 8
_REVISION = 4  # must equal impls_revision() in native.c
_HUGE_OUTPUT = 4 << 20
_ABSENT = (0,) * 5

# The structures of native.h. Each kernel takes one, which begins with the options.
_NUMBERS = "".join({float: "d", int: "q", bool: "q"}.get(kind, "") for kind in Options.__annotations__.values())
_OPTIONS = f"qPP{_NUMBERS}"
_FIRST_NUMBER, _AFTER_NUMBERS = Options._fields.index("label_smoothing"), Options._fields.index("reduction")
_COMPARED = "3qPP"
_ROWS = "P4qP4qPP6qP4qPd"
_HEADER = struct.Struct(f"{_OPTIONS}P3qP{_COMPARED}")
_STATISTICS = struct.Struct(f"{_OPTIONS}{_ROWS}PqP{_COMPARED}")
_FINISH = struct.Struct(f"{_OPTIONS}PqPqP")
_TOTAL = struct.Struct(f"{_OPTIONS}P5qPP")
_FORWARD = struct.Struct(f"{_OPTIONS}{_ROWS}PqPqPP")
_GRADIENT = struct.Struct(f"{_OPTIONS}{_ROWS}PPqPqPP4q")


@functools.cache
def library() -> ctypes.CDLL | None:
    """Load the compiled kernels. Return None if they were not built, or were built from other sources."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    try:
        loaded = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None
    if loaded is not None and not _is_current(loaded):
        warnings.warn("impls' C kernels are out of date, so they are not used: install the package again", stacklevel=1)
        return None
    return loaded


def _is_current(built: ctypes.CDLL) -> bool:
    """Return whether the library was built from these sources, as far as its revision and its argument size show."""
    revision = built.impls_revision() if hasattr(built, "impls_revision") else None
    return revision == _REVISION and built.impls_job_size() == _STATISTICS.size


@functools.cache
def instruction_set() -> int:
    """Return the widest instruction set that this CPU has, as an index of ``INSTRUCTION_SETS``."""
    return loaded().impls_best_isa()


def header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    own = target.data_ptr(), target.numel(), start, size, out.data_ptr()
    loaded().impls_header(_HEADER.pack(*_options(options), *own, *_compared(options)))


def statistics(rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.statistics(rows, target, width, options, out)
    loaded().impls_statistics(statistics_job(rows, target, width, options, out))


def statistics_job(rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor) -> bytes:
    own = target.data_ptr(), -1 if width is None else width, out.data_ptr()
    return _STATISTICS.pack(
        *_options(options), *_rows(rows, options), *own, *(_ABSENT if width is None else _compared(options))
    )


join = torch_backend.join  # which is a small part of a fused loss


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
    return bool(loaded().impls_finish(finish_job(messages, ranks, target, options, out)))


def finish_job(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bytes:
    own = messages.data_ptr(), ranks, target.data_ptr(), target.numel(), out.data_ptr()
    return _FINISH.pack(*_options(options), *own)


def total(parts: Tensor, length: int | None, options: Options, loss: Tensor, factor: Tensor) -> bool:
    stride = parts.shape[-1]
    own = parts.data_ptr(), parts.numel() // stride, stride, -1 if length is None else length
    outputs = options.reduction == "mean", _DTYPES[loss.dtype], loss.data_ptr(), factor.data_ptr()
    return bool(loaded().impls_total(_TOTAL.pack(*_options(options), *own, *outputs)))


def forward(rows: Rows, target: Tensor, width: int, options: Options, factor_and_results: Tensor, loss: Tensor) -> bool:
    """Write the cross-entropy of unsharded logits into the fp32 ``loss``. Return whether the input is valid.

    ``factor_and_results`` gets the factor on the sum (1 / count for a mean), then what backward needs of each token.
    """
    factor, reduction = factor_and_results.data_ptr(), _REDUCTIONS[options.reduction]
    own = target.data_ptr(), width, factor + _FP64_BYTES, reduction, loss.data_ptr(), factor
    valid = loaded().impls_forward(_FORWARD.pack(*_options(options), *_rows(rows, options), *own))
    if valid < 0:
        raise MemoryError(f"out of memory for the softmax statistics of {target.numel()} tokens")
    return bool(valid)


def backward(rows: Rows, factor_and_results: Tensor, grad_loss: Tensor, options: Options, out: Tensor) -> None:
    """Write the logits' gradient after ``forward``."""
    factor = factor_and_results.data_ptr()
    own = factor + _FP64_BYTES, *_per_token(grad_loss), *_per_token(None), factor, *strided(out)
    loaded().impls_gradient(_GRADIENT.pack(*_options(options), *_rows(rows, options), *own))


def gradient(rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor) -> None:
    if rows.logits.dtype == torch.float64:
        return torch_backend.gradient(rows, results, upstream, options, out)
    loaded().impls_gradient(gradient_job(rows, results, upstream, options, out))


def gradient_job(rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor) -> bytes:
    grad_loss, grad_entropy, factor = upstream or (None, None, None)
    own = (
        results.data_ptr(),
        *_per_token(grad_loss),
        *_per_token(grad_entropy),
        0 if factor is None else factor.data_ptr(),
        *strided(out),
    )
    return _GRADIENT.pack(*_options(options), *_rows(rows, options), *own)


def prefer_huge_pages(fresh: Tensor) -> None:
    """Ask the OS to back a large, contiguous CPU tensor with huge pages. Call it before the first write."""
    if fresh.nbytes >= _HUGE_OUTPUT and fresh.device.type == "cpu" and library() is not None:
        loaded().impls_prefer_huge_pages(ctypes.c_void_p(fresh.data_ptr()), ctypes.c_int64(fresh.nbytes))


@functools.cache
def loaded() -> ctypes.CDLL:
    built = library()
    assert built is not None
    return built


def _options(options: Options) -> tuple[object, ...]:
    weights, temperature = options[:2]
    own = (0, 0) if weights is None else (weights.numel(), weights.data_ptr())
    return *own, 0 if temperature is None else temperature.data_ptr(), *options[_FIRST_NUMBER:_AFTER_NUMBERS]


def _compared(options: Options) -> tuple[int, ...]:
    if not options.settings:
        return _ABSENT
    constants, of_tokens = options.constants, options.token_checksum
    own = (0, 0) if constants is None else (constants.numel(), constants.data_ptr())
    return *checksums.on_the_host(options), *own, 0 if of_tokens is None else of_tokens.data_ptr()


def _rows(rows: Rows, options: Options) -> tuple[float, ...]:
    logits, soft_labels, class_weight, left_out, packed = rows
    *outer, inner, width = logits.shape
    sizes = outer[0] * inner if outer else inner, inner, width, torch.get_num_threads(), instruction_set()
    labels = _ABSENT if soft_labels is None else strided(soft_labels)
    ids = (0, 0) if left_out is None else (left_out.data_ptr(), left_out.shape[-1])
    weights = 0 if class_weight is None else class_weight.data_ptr()
    packing = (*_ABSENT, 0, 0) if packed is None else (*strided(packed.codes), packed.grid.data_ptr(), reach(options))
    return *strided(logits), *labels, weights, *ids, *sizes, *packing


def strided(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), _DTYPES[tensor.dtype], *row_strides(tensor)


def _per_token(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0) if tensor.ndim else 0)
