"""Nanotron's vocab-parallel loss."""

from torch import Tensor

from conformance.declaration import Shard, adapter


# The first import breaks a cycle that the second would run into.
@adapter(imports=("nanotron.parallel.tied_parameters", "nanotron.parallel.tensor_parallel.functional"))
def nanotron(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from nanotron.parallel.tensor_parallel.functional import sharded_cross_entropy

    return sharded_cross_entropy(logits, target, shard.group)
