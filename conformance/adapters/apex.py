"""Apex's vocab-parallel loss, from the deprecated ``apex.transformer``. Written from its source; not yet run."""

from torch import Tensor

from conformance.declaration import Shard, adapter


def _make_groups(shard: Shard) -> None:
    from apex.transformer import parallel_state

    parallel_state.initialize_model_parallel(shard.world_size)


@adapter(
    supports={"label_smoothing"},
    conventions={"smoothing": "others"},
    devices={"cuda"},
    groups="contiguous",
    setup=_make_groups,
)
def apex(logits: Tensor, target: Tensor, shard: Shard, label_smoothing: float = 0.0) -> Tensor:
    from apex.transformer.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy

    return vocab_parallel_cross_entropy(logits, target, label_smoothing)
