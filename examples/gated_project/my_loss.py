"""A project's own vocab-parallel loss, which ``test_my_loss.py`` gates."""

import torch
import torch.distributed as dist
from torch import Tensor


def cross_entropy(logits: Tensor, target: Tensor, group: dist.ProcessGroup) -> Tensor:
    width = logits.shape[-1]
    if ((target < 0) | (target >= width * group.size())).any():
        raise IndexError("a class id is out of range")
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    peak = x.detach().amax(-1, keepdim=True).contiguous()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=group)
    x = x - peak
    hit = torch.arange(width, device=x.device) + group.rank() * width == target[..., None]
    mine = torch.stack([x.exp().sum(-1), torch.where(hit, x, 0).sum(-1)])
    summed = mine.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=group)
    total, picked = summed + (mine - mine.detach())  # the sums' values, with this rank's gradient
    return total.log() - picked
