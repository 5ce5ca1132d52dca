"""A plain loss on DTensors: local arithmetic, with all-reduces over the mesh's own groups."""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate


class Add(torch.autograd.Function):
    """A sum over ranks, of which each then back-propagates the same gradient."""

    @staticmethod
    def forward(ctx, part, groups):
        total = part.clone(memory_format=torch.contiguous_format)
        for group in groups:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return upstream, None


def loss(logits, target, shard, reduction="none", ignore_index=-100, dim=-1):
    mesh = shard.mesh
    over_classes, over_tokens = [mesh.get_group("tp")], [mesh.get_group("dp"), mesh.get_group("sp")]
    x = logits.to_local().movedim(dim, -1).to(torch.promote_types(logits.dtype, torch.float32))
    peak = torch.nn.functional.pad(x.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True).contiguous()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=over_classes[0])
    shifted = x - peak
    log_sum = Add.apply(shifted.exp().sum(-1), over_classes).log()

    labels = target.to_local()
    if labels.is_floating_point():
        wanted = labels.movedim(dim, -1).to(x.dtype)
        kept, mass = torch.ones_like(log_sum, dtype=torch.bool), Add.apply(wanted.sum(-1), over_classes)
    else:
        wanted = torch.arange(shard.start, shard.stop, device=x.device) == labels[..., None]
        kept = labels != ignore_index
        mass = torch.where(kept & ((labels < 0) | (labels >= shard.total)), math.nan, 1.0)
    picked = Add.apply(torch.where(wanted > 0, wanted * shifted, 0).sum(-1), over_classes)
    losses = torch.where(kept, mass * log_sum - picked, 0)

    if reduction != "none":
        total, count = Add.apply(torch.stack([losses.sum(), kept.sum().to(x.dtype)]), over_tokens)
        value = total if reduction == "sum" else total / count.detach()
        return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    axis = dim % logits.ndim
    shape = logits.shape[:axis] + logits.shape[axis + 1 :]
    placements = [
        Replicate() if p.is_replicate() or p.dim == axis else type(p)(p.dim - (p.dim > axis)) for p in logits.placements
    ]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(losses.contiguous(), mesh, placements, shape=shape, stride=stride)
