"""Raising on a condition that is held in a tensor, without making the host wait for a GPU."""

import torch
from torch import Tensor

from impls.kernels import torch_internals


def require(condition: Tensor, message: str) -> None:
    """Raise unless the 0-d ``condition`` holds. On a GPU, or in a compiled graph, that is an assert."""
    if torch.compiler.is_compiling() or not condition.is_cpu:
        torch_internals.assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
