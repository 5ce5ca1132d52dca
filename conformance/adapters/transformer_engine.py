"""Transformer Engine's parallel loss. Written from its source at 2.21.0; not yet run."""

from torch import Tensor

from conformance.declaration import Shard, adapter


@adapter(
    supports={"ignore_index", "label_smoothing"},
    reductions={"none", "mean"},
    dtypes={"fp32", "bf16"},
    devices={"cuda"},
    imports="transformer_engine.pytorch.cross_entropy",
)
def transformer_engine(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str = "none",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    return parallel_cross_entropy(logits, target, label_smoothing, reduction == "mean", shard.group, ignore_index)
