"""PyTorch's loss of each token, as input for a library's function that only reduces."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

NOTE = "the reduction is the library's, and each token's loss is PyTorch's"
# A mean that DDP or FSDP goes on to average over the ranks. The trainers that call it have fp32 losses.
AVERAGED: dict[str, Any] = {"layout": "batch", "reductions": {"mean"}, "dtypes": {"fp32"}}


def losses(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Return the ``[B, S]`` cross-entropies of ``logits[B, S, V]``, with 0 at ignored tokens."""
    flat = F.cross_entropy(logits.flatten(0, 1), target.flatten().long(), ignore_index=ignore_index, reduction="none")
    return flat.view(target.shape)


def count(kept: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return the number of true elements of ``kept`` on all ranks of ``group``."""
    total = kept.sum()
    dist.all_reduce(total, group=group)
    return total
