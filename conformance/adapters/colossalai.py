"""Colossal-AI's vocab-parallel loss, which returns only a mean or a sum."""

from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    supports={"ignore_index"},
    reductions={"mean", "sum"},
    dtypes=UP_TO_FP32,
    imports="colossalai.shardformer.layer.loss",
)
def colossalai(logits: Tensor, target: Tensor, shard: Shard, reduction: str, **options: Any) -> Tensor:
    from colossalai.shardformer.layer.loss import cross_entropy_1d

    # Colossal-AI's own models pass their dtype here too.
    return cross_entropy_1d(logits, target, process_group=shard.group, dtype=logits.dtype, mode=reduction, **options)
