"""Choosing a back end."""

import importlib.util

import torch

from impls.kernels import native_backend, torch_backend
from impls.kernels.interface import Backend

NAMES = ("auto", "triton", "native", "torch")
HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_NATIVE = native_backend.library() is not None


def choose(name: str, device: torch.device) -> str:
    """The back end that ``name`` means on ``device``, or an error that says why there is none."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, got {name!r}")
    if name == "auto" and device.type == "cuda" and HAS_TRITON:
        return "triton"
    if name == "auto":
        return "native" if device.type == "cpu" and HAS_NATIVE else "torch"
    if name == "native" and device.type not in ("cpu", "meta"):
        raise ValueError(f"backend='native' runs on CPUs, but the input is on {device}")
    if name == "native" and not HAS_NATIVE:
        raise ValueError("backend='native' was not built: install the package again where there is a C compiler")
    if name == "triton" and not HAS_TRITON:
        raise ValueError("backend='triton' needs Triton: pip install triton")
    return name


def load(name: str, device: torch.device) -> Backend:
    if name == "native" and device.type == "cpu":
        return native_backend
    if name != "triton":
        return torch_backend
    from impls.kernels import triton_backend

    if device.type == "cpu" and not triton_backend.INTERPRETED:
        raise ValueError(
            "backend='triton' takes CPU tensors only in Triton's interpreter: "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return triton_backend
