"""DeepSpeed's vocab-parallel and sequence-parallel losses."""

from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.decorator import adapter

SHARED: dict[str, Any] = {"reductions": REDUCTIONS, "dtypes": UP_TO_FP32, "imports": "deepspeed.sequence.cross_entropy"}


def _join(shard: Shard) -> None:
    import deepspeed

    deepspeed.init_distributed(auto_mpi_discovery=False)


@adapter(
    supports={"ignore_index", "uneven"},
    conventions={"all_ignored": "zero", "empty_shards": "refused"},
    setup=_join,
    **SHARED,
)
def deepspeed_vocab(logits: Tensor, target: Tensor, shard: Shard, reduction: str = "none", **options: Any) -> Tensor:
    from deepspeed.sequence.cross_entropy import vocab_parallel_cross_entropy

    bounds = {"vocab_start_index": shard.start, "vocab_end_index": shard.stop}
    return vocab_parallel_cross_entropy(logits, target, shard.group, reduction=reduction, **bounds, **options)


@adapter("sequence", supports={"ignore_index"}, conventions={"all_ignored": "zero"}, setup=_join, **SHARED)
def deepspeed_sequence(logits: Tensor, target: Tensor, shard: Shard, reduction: str = "none", **options: Any) -> Tensor:
    from deepspeed.sequence.cross_entropy import vocab_sequence_parallel_cross_entropy

    return vocab_sequence_parallel_cross_entropy(
        logits, target, shard.group, reduction=reduction, gather_sequence_loss=reduction == "none", **options
    )
