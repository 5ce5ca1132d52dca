"""Liger Kernel's vocab-parallel loss, with the defaults of its module."""

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    supports={"ignore_index", "label_smoothing"},
    dtypes=UP_TO_FP32,
    cpu_env={"TRITON_INTERPRET": "1"},
    imports="liger_kernel.ops.vocab_parallel_cross_entropy",
)
def liger(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    from liger_kernel.ops.vocab_parallel_cross_entropy import LigerVocabParallelCEFunction

    return LigerVocabParallelCEFunction.apply(
        logits, target, shard.group, ignore_index, label_smoothing, "pytorch", "global"
    )
