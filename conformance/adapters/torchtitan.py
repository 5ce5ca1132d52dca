"""torchtitan's summed loss on DTensors."""

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.declaration import MESH_DIMS
from conformance.losses.decorator import adapter


@adapter(
    "mesh",
    supports={"ignore_index", "uneven"},
    reductions={"sum"},
    conventions={"ignore_index": "-100", "empty_shards": "refused"},
    dtypes=UP_TO_FP32,
    mesh_dims=MESH_DIMS,
    imports="torchtitan.components.loss",
)
def torchtitan(logits: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int = -100) -> Tensor:
    from torchtitan.components.loss import cross_entropy_loss

    return cross_entropy_loss(logits, target)
