"""A plain sequence-parallel loss: local losses, then one all-reduce."""

import math

import torch
import torch.distributed as dist


class Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, shard):
        ctx.shard = shard
        whole = part.new_zeros(shard.total, *part.shape[1:])
        whole[shard.start : shard.stop] = part
        dist.all_reduce(whole, group=shard.group)
        return whole

    @staticmethod
    def backward(ctx, upstream):
        return upstream[ctx.shard.start : ctx.shard.stop], None


def loss(logits, target, shard, reduction="none", ignore_index=-100, label_smoothing=0.0):
    classes = logits.shape[-1]
    kept = target != ignore_index
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    ids = target.long().clamp(0, classes - 1)
    losses = -log_p.gather(-1, ids[..., None]).squeeze(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(-1)
    losses = torch.where(kept, losses.masked_fill(ids != target, math.nan), 0)
    whole, counts = Share.apply(torch.stack([losses, kept.to(losses.dtype)], -1), shard).unbind(-1)
    if reduction == "none":
        return whole
    return whole.sum() if reduction == "sum" else whole.sum() / counts.detach().sum()
