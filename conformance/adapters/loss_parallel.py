"""PyTorch's ``loss_parallel``: ``F.cross_entropy`` on a DTensor whose class axis is sharded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

from conformance.core.declaration import Shard
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.decorator import adapter


@adapter(
    "vocab",
    supports={"ignore_index", "class_weight", "uneven"},
    reductions=REDUCTIONS,
    split="chunk",
    context=lambda shard: parallel.loss_parallel(),
)
def loss_parallel(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    class_weight: Tensor | None = None,
    reduction: str = "none",
    **options: Any,
) -> Tensor:
    rows = logits.reshape(target.numel(), logits.shape[-1])
    whole = dtensor.DTensor.from_local(
        rows,
        DeviceMesh.from_group(shard.group, shard.device.type),
        [dtensor.Shard(1)],
        shape=torch.Size([len(rows), shard.total]),
        stride=(shard.total, 1),
    )
    loss: Any = F.cross_entropy(whole, target.reshape(-1), class_weight, reduction=reduction, **options)
    return loss.to_local().view(target.shape if loss.ndim else ())
