"""Transformer Engine's parallel loss, which is made of Triton kernels."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from conformance.adapters.isolated import import_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "transformer_engine.pytorch.cross_entropy"


class _SaidToBeOnCuda:
    """A proxy for a CPU tensor that reports ``is_cuda``, to pass Transformer Engine's input validation."""

    is_cuda = True

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensor, name)


def _load(shard: Shard) -> None:
    if shard.device.type == "cuda":
        importlib.import_module(MODULE)
        return
    helpers: Any = SimpleNamespace(no_torch_dynamo=lambda: torch.compiler.disable)
    sys.modules["transformer_engine.pytorch.jit"] = helpers
    import_alone("transformer_engine.common.triton.cross_entropy")
    import_alone("transformer_engine.pytorch.triton.cross_entropy")
    module: Any = import_alone(MODULE)
    if validate := getattr(module, "_validate_inputs", None):
        module._validate_inputs = lambda logits, *others: validate(_SaidToBeOnCuda(logits), *others)


@adapter(
    supports={"ignore_index", "label_smoothing"},
    reductions={"none", "mean"},
    conventions={"all_ignored": "zero"},
    dtypes={"fp32", "bf16"},
    setup=_load,
    cpu_env={"TRITON_INTERPRET": "1"},
    note="bridge on a CPU: its loss modules are loaded without the CUDA libraries, and its test of is_cuda is passed",
)
def transformer_engine(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str = "none",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    mean = reduction == "mean"
    loss = sys.modules[MODULE].parallel_cross_entropy(logits, target, label_smoothing, mean, shard.group, ignore_index)
    return loss.view(()) if mean else loss  # its mean has the shape [1]
