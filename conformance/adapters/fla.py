"""Flash Linear Attention's Triton losses, from logits and fused with the head. Both take one token axis."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

PLAIN, FUSED = "fla.modules.fused_cross_entropy", "fla.modules.fused_linear_cross_entropy"
OPTIONS = {"ignore_index", "label_smoothing", "temperature", "softcap"}
SHARED: dict[str, Any] = {"dtypes": UP_TO_FP32, "cpu_env": {"TRITON_INTERPRET": "1"}}


def _keywords(shard: Shard, temperature: float = 1.0, softcap: float | None = None, **others: Any) -> dict[str, Any]:
    return {"logit_scale": 1 / temperature, "logit_softcapping": softcap, "process_group": shard.group, **others}


@adapter(supports=OPTIONS | {"z_loss"}, imports=PLAIN, **SHARED)
def fla(logits: Tensor, target: Tensor, shard: Shard, z_loss: float = 0.0, **options: Any) -> Tensor:
    rows = logits.reshape(target.numel(), logits.shape[-1])
    losses, _ = sys.modules[PLAIN].cross_entropy_loss(
        rows, target.reshape(-1), lse_square_scale=z_loss, **_keywords(shard, **options)
    )
    return losses.view(target.shape)


@adapter(
    "linear",
    supports=OPTIONS | {"bias"},
    reductions={"mean", "sum"},
    conventions={"all_ignored": "zero"},
    imports=FUSED,
    **SHARED,
)
def fla_linear(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    return sys.modules[FUSED].fused_linear_cross_entropy_loss(
        rows, target.reshape(-1), weight, **_keywords(shard, **options)
    )
