"""Apex's vocab-parallel loss, from the deprecated ``apex.transformer``."""

import torch.distributed as dist
from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


def _make_groups(shard: Shard) -> None:
    from apex.transformer import parallel_state

    if dist.get_backend() != "nccl":
        parallel_state.new_process_group = lambda ranks, backend: dist.new_group(ranks)
    parallel_state.initialize_model_parallel(shard.world_size)


@adapter(
    supports={"label_smoothing"},
    conventions={"smoothing": "others"},
    groups="contiguous",
    setup=_make_groups,
    note="bridge without NCCL: its new_process_group, which insists on NCCL, makes groups of the default back end",
)
def apex(logits: Tensor, target: Tensor, shard: Shard, label_smoothing: float = 0.0) -> Tensor:
    from apex.transformer.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy

    return vocab_parallel_cross_entropy(logits, target, label_smoothing)
