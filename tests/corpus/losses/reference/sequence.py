"""A sequence-parallel loss: local losses, then one all-reduce."""

import math

import torch
import torch.distributed as dist

from tests.corpus.losses.reference import Reference, working_dtype

DECLARATION = {"supports": {"ignore_index", "label_smoothing", "uneven"}, "reductions": {"none", "mean", "sum"}}


class Sequence(Reference):
    declaration = DECLARATION | {"layout": "sequence"}

    def __init__(self, shard, reduction="none", ignore_index=-100, label_smoothing=0.0):
        self.shard, self.reduction, self.ignore_index, self.eps = shard, reduction, ignore_index, label_smoothing

    def __call__(self, logits, target):
        kept = target != self.ignore_index
        losses = self.local_losses(logits, target, kept)
        whole, counts = self.differentiably(torch.stack([losses, kept.to(losses.dtype)], -1)).unbind(-1)
        if self.reduction == "none":
            return whole
        return whole.sum() if self.reduction == "sum" else self.mean(whole, counts.detach())

    def log_p(self, x):
        return x.log_softmax(-1)

    def local_losses(self, logits, target, kept):
        log_p, ids = self.log_p(logits.to(working_dtype(logits))), target.long().clamp(0, logits.shape[-1] - 1)
        losses = -log_p.gather(-1, ids[..., None]).squeeze(-1)
        if self.eps:
            losses = (1 - self.eps) * losses - self.eps * log_p.mean(-1)
        return torch.where(kept, losses.masked_fill(ids != target, math.nan), 0)

    def mean(self, losses, counts):
        return losses.sum() / counts.sum()

    def forward(self, part):
        whole = part.new_zeros(self.shard.total, *part.shape[1:])
        whole[self.shard.start : self.shard.stop] = part
        dist.all_reduce(whole, group=self.shard.group)
        return whole, ()

    def backward(self, upstream):
        return upstream[self.shard.start : self.shard.stop]
