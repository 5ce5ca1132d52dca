"""VeOmni's mean over the tokens of a sequence-parallel group, from each rank's own mean."""

import sys

import torch.nn.functional as F
from torch import Tensor

from conformance.adapters import per_token
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "veomni.distributed.sequence_parallel.loss"


@adapter(
    supports={"ignore_index"},
    conventions={"combine": "mean", "all_ignored": "zero"},
    mesh_dims={"sp"},
    context=loaded_alone(MODULE),
    note=f"{per_token.NOTE}; bridge: {ALONE}",
    **per_token.AVERAGED,
)
def veomni(logits: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int = -100) -> Tensor:
    assert shard.mesh is not None
    own_mean = F.cross_entropy(logits.flatten(0, 1), target.flatten().long(), ignore_index=ignore_index)
    own_count = (target != ignore_index).sum()
    return sys.modules[MODULE].reduce_sequence_parallel_loss(own_mean, own_count, shard.mesh.get_group("sp"))
