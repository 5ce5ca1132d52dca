"""The matrix products of a linear head, which are summed in fp32 or better, and buffers for their results."""

from typing import Any

import torch
from torch import Tensor

from impls.kernels import native_backend


def has_wide_products(like: Tensor, dtype: torch.dtype) -> bool:
    """Return whether ``torch.mm`` on the device of ``like`` can give an fp32 result from ``dtype`` inputs.

    A CPU cannot, ROCm may refuse, and CUDA refuses bf16 before sm80.
    """
    if like.device.type != "cuda":
        return False
    return not torch.version.hip and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(like.device)[0] >= 8)


def buffer(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate ``[rows, width]`` with aligned rows, which the fastest products need, for any width such as 50,257."""
    whole = like.new_empty(rows, width + -width % 64, dtype=dtype)
    native_backend.prefer_huge_pages(whole)
    return whole[:, :width]


def write(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """Write ``a @ b`` into ``out``, or add it to ``out``. This needs no temporary, and autocast leaves it alone."""
    widening: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if add:
        torch.addmm(out, a, b, out=out, **widening)
    else:
        torch.mm(a, b, out=out, **widening)
