"""A loss on DTensors: local arithmetic, with all-reduces over the mesh's own groups."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.corpus.losses.reference import Reference, working_dtype

DECLARATION = {"supports": {"ignore_index", "dim", "soft_labels", "uneven"}, "reductions": {"none", "mean", "sum"}}


class Mesh(Reference):
    declaration = DECLARATION | {"layout": "mesh", "mesh_dims": {"dp", "sp", "tp"}}

    def __init__(self, shard, reduction="none", ignore_index=-100, dim=-1):
        self.shard, self.mesh, self.reduction, self.ignore_index, self.dim = (
            shard,
            shard.mesh,
            reduction,
            ignore_index,
            dim,
        )

    def __call__(self, logits, target):
        self.axis, self.placements = self.dim % logits.ndim, logits.placements
        x = self.classes_last(logits.to_local()).to(working_dtype(logits))
        shifted = x - self.peak(F.pad(x.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True).contiguous())
        log_sum, labels = self.total(shifted.exp().sum(-1)).log(), target.to_local()
        if labels.is_floating_point():
            wanted = labels.movedim(self.dim, -1).to(x.dtype)
            kept, mass = torch.ones_like(log_sum, dtype=torch.bool), self.mass(wanted)
        else:
            wanted, kept = self.columns(x) == labels[..., None], labels != self.ignore_index
            mass = torch.where(kept & ((labels < 0) | (labels >= self.shard.total)), math.nan, 1.0)
        picked = self.add(torch.where(wanted != 0, wanted * shifted, 0).sum(-1), self.class_dims())
        losses = torch.where(kept, mass * log_sum - picked, 0)
        if self.reduction == "none":
            return self.placed(losses, logits.shape[: self.axis] + logits.shape[self.axis + 1 :])
        total, count = self.add(self.local_sums(losses, kept), self.token_dims())
        value = total if self.reduction == "sum" else total / count.detach()
        return DTensor.from_local(value, self.mesh, [Replicate()] * self.mesh.ndim)

    def class_dims(self):
        return [dim for dim, placement in enumerate(self.placements) if placement.is_shard(self.axis)]

    def token_dims(self):
        return [dim for dim, each in enumerate(self.placements) if each.is_shard() and each.dim != self.axis]

    def add(self, part, dims):
        """A sum over ranks, of which each then back-propagates the same gradient."""
        total = part.detach().clone(memory_format=torch.contiguous_format)
        for dim in dims:
            dist.all_reduce(total, group=self.mesh.get_group(dim))
        return self.differentiably(part, total)

    def forward(self, part, total):
        return total.clone(), ()

    def backward(self, upstream):
        return upstream, None

    def classes_last(self, local):
        return local.movedim(self.dim, -1)

    def peak(self, local):
        for dim in self.class_dims():
            dist.all_reduce(local, dist.ReduceOp.MAX, group=self.mesh.get_group(dim))
        return local

    def total(self, local):
        return self.add(local, self.class_dims())

    def mass(self, wanted):
        return self.add(wanted.sum(-1), self.class_dims())

    def columns(self, x):
        return torch.arange(self.shard.start, self.shard.stop, device=x.device)

    def local_sums(self, losses, kept):
        return torch.stack([losses.sum(), kept.sum().to(losses.dtype)])

    def placed(self, losses, shape):
        placements = [
            Shard(each.dim - (each.dim > self.axis)) if each.is_shard() and each.dim != self.axis else Replicate()
            for each in self.placements
        ]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(losses.contiguous(), self.mesh, placements, shape=shape, stride=stride)
