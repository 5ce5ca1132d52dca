"""FairScale's vocab-parallel loss, which takes its group from global state."""

from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


def _make_groups(shard: Shard) -> None:
    from fairscale.nn.model_parallel import initialize_model_parallel

    initialize_model_parallel(shard.world_size)


@adapter(groups="contiguous", setup=_make_groups)
def fairscale(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from fairscale.nn.model_parallel.cross_entropy import vocab_parallel_cross_entropy

    return vocab_parallel_cross_entropy(logits, target)
