"""The matrix products of a linear head, which are summed in fp32 or better, and buffers for their results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impls._core.arguments import LinearInputs
from impls.kernels import native_backend, torch_internals
from impls.kernels.interface import working_dtype
from impls.kernels.library import check_memory

ALIGNMENT = 64  # in columns


def has_wide_products(like: Tensor, dtype: torch.dtype) -> bool:
    """Return whether ``torch.mm`` on the device of ``like`` can give an fp32 result from ``dtype`` inputs.

    A CPU cannot, ROCm may refuse, and CUDA refuses bf16 before sm80.
    """
    if like.device.type != "cuda":
        return False
    return not torch.version.hip and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(like.device)[0] >= 8)


def operand_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which ``dtype`` inputs are multiplied: their own on tensor cores, and else fp32 or fp64."""
    return dtype if has_wide_products(like, dtype) else working_dtype(dtype)


def aligned(width: int) -> int:
    return (width + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def buffer(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate ``[rows, width]`` with aligned rows, which the fastest products need, for any width such as 50,257."""
    return fresh(like, (rows, aligned(width)), dtype)[:, :width]


def fresh(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor that may be large, and that a product is about to fill."""
    out = like.new_empty(shape, dtype=dtype)
    if torch_internals.is_plain(out):  # and no fake, which has no memory
        native_backend.prefer_huge_pages(out)
    return out


def empty_gradients(inputs: LinearInputs, needs: Sequence[bool], of_weight: torch.dtype | None = None) -> list[Tensor]:
    """Allocate the gradients of the hidden states, the weight and the bias. One that is not needed has size 0.

    They are fp32 or fp64, unless the weight's gets the dtype ``of_weight``.
    """
    hidden, weight, _ = inputs
    work = working_dtype(hidden.dtype)
    kinds = zip((hidden.shape, weight.shape, weight.shape[:1]), (work, of_weight or work, work), needs, strict=True)
    return [fresh(hidden, shape if needed else (0,), dtype) for shape, dtype, needed in kinds]


def check_inputs(inputs: LinearInputs) -> None:
    for name, tensor in zip(("the hidden states", "the weight", "the bias"), inputs, strict=True):
        if tensor is not None:
            check_memory(name, tensor)


def write(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """Write ``a @ b`` into ``out``, or add it to ``out``. This needs no temporary, and autocast leaves it alone."""
    widening: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if add:
        torch.addmm(out, a, b, out=out, **widening)
    else:
        torch.mm(a, b, out=out, **widening)
