"""Megatron Core's two vocab-parallel losses. Both compute in fp32, so neither is declared for fp64."""

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    supports={"label_smoothing"},
    conventions={"smoothing": "others"},
    dtypes=UP_TO_FP32,
    imports="megatron.core.tensor_parallel.cross_entropy",
)
def megatron(logits: Tensor, target: Tensor, shard: Shard, label_smoothing: float = 0.0) -> Tensor:
    from megatron.core.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy

    return vocab_parallel_cross_entropy(logits, target, label_smoothing, shard.group)


@adapter(dtypes=UP_TO_FP32, imports="megatron.core.fusions.fused_cross_entropy")
def megatron_fused(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    return fused_vocab_parallel_cross_entropy(logits, target, shard.group)
