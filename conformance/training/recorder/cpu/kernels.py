"""Kernels that are generated for a GPU: Inductor's, FlexAttention's and Triton's."""

from typing import Any

import torch

from .. import imports, patching
from .common import note, refuse


def stand_in() -> None:
    patching.replace(torch, "compile", _compile)
    imports.after("torch.nn.attention.flex_attention", _flex_attention)
    imports.after("triton.runtime.jit", _triton)


def _compile(original: Any, model: Any = None, **options: Any) -> Any:
    """Inductor's kernels for a CPU are not those for a GPU, and take minutes and a C++ compiler to build."""
    if options.get("backend") not in (None, "inductor"):
        return original(model, **options)
    note("compile")
    if isinstance(model, torch.nn.Module):
        return torch.compiler.disable(model)  # which wraps it as torch.compile does, with an _orig_mod
    return (lambda function: function) if model is None else model


def _flex_attention(module: Any) -> None:
    """torch has no backward for it on a CPU. Its own formula for the forward is plain code, which autograd follows."""
    from torch._higher_order_ops.flex_attention import math_attention

    module._validate_device = lambda *tensors: note("flex")
    module._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True
    module.flex_attention_hop = math_attention


def _triton(module: Any) -> None:
    patching.replace(
        module.JITFunction, "run", lambda run, kernel, *a, **k: refuse(f"the Triton kernel {kernel.__name__}")
    )
