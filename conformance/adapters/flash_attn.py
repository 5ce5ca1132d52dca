"""FlashAttention's Triton loss, which takes 2-D logits."""

import contextlib
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import import_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "flash_attn.ops.triton.cross_entropy"


def _load(shard: Shard) -> None:
    if shard.device.type == "cuda":
        importlib.import_module(MODULE)
    else:
        import_alone(MODULE)
        torch.cuda.device = contextlib.nullcontext  # type: ignore[assignment,misc]


@adapter(
    supports={"ignore_index", "label_smoothing", "temperature", "z_loss"},
    dtypes=UP_TO_FP32,
    setup=_load,
    cpu_env={"TRITON_INTERPRET": "1"},
    note="bridge on a CPU: its loss module is loaded without the CUDA extension, and torch.cuda.device does nothing",
)
def flash_attn(
    logits: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0, z_loss: float = 0.0, **options: Any
) -> Tensor:
    losses, _ = sys.modules[MODULE].cross_entropy_loss(
        logits.reshape(target.numel(), logits.shape[-1]),
        target.reshape(-1),
        logit_scale=1 / temperature,
        lse_square_scale=z_loss,
        process_group=shard.group,
        **options,
    )
    return losses.view(target.shape)
