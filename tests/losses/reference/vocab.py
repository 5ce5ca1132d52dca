"""A plain vocab-parallel loss with three all-reduces. Faulty losses and mutants are edits of this text."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F


def combine(tensor, shard, op=dist.ReduceOp.SUM):
    tensor = tensor.contiguous()
    dist.all_reduce(tensor, op, group=shard.group)
    return tensor


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, kept, weight, shard, classes, eps, temperature, softcap, z_loss):
        x = logits.to(weight.dtype) / temperature
        slope = torch.ones_like(x) / temperature
        if softcap:
            tanh = torch.tanh(x / softcap)
            x, slope = softcap * tanh, slope * (1 - tanh * tanh)
        columns = torch.arange(shard.start, shard.stop, device=x.device)
        x = x.masked_fill(columns >= classes, -math.inf)

        local_peak = F.pad(x, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        peak = combine(local_peak, shard, dist.ReduceOp.MAX)
        shifted = x - peak
        total = combine(shifted.exp().sum(-1, keepdim=True), shard)
        log_p = shifted - total.log()

        hit = columns == target[..., None]
        wanted = (hit.to(x.dtype) * (1 - eps) + eps / classes) * weight[shard.start : shard.stop] * kept[..., None]
        terms = torch.where(wanted > 0, -wanted * log_p, 0)
        loss, mass = combine(torch.stack([terms.sum(-1), wanted.sum(-1)]), shard)
        if z_loss:
            lse = (peak + total.log()).squeeze(-1) * kept
            loss, mass = loss + z_loss * lse * lse, mass + 2 * z_loss * lse
        ctx.save_for_backward(log_p.exp(), wanted, mass, slope)
        return loss.clone()

    @staticmethod
    def backward(ctx, upstream):
        softmax, wanted, mass, slope = ctx.saved_tensors
        grad = (softmax * mass[..., None] - wanted) * slope * upstream[..., None]
        return grad, None, None, None, None, None, None, None, None, None


def loss(logits, target, shard, reduction="none", ignore_index=-100, class_weight=None, vocab_size=None,
         label_smoothing=0.0, temperature=1.0, softcap=None, z_loss=0.0):  # fmt: skip
    classes = vocab_size or shard.total
    target = target.long()
    kept = target != ignore_index
    if (kept & ((target < 0) | (target >= classes))).any():
        raise IndexError("a class id is out of range")
    work = torch.promote_types(logits.dtype, torch.float32)
    weight = torch.zeros(shard.total, dtype=work, device=logits.device)
    weight[:classes] = 1 if class_weight is None else class_weight
    if torch.is_tensor(temperature):
        temperature = temperature[..., None]
    losses = Loss.apply(logits, target, kept, weight, shard, classes, label_smoothing, temperature, softcap, z_loss)
    if reduction == "none":
        return losses
    total = losses[kept].sum()
    return total if reduction == "sum" else total / weight[target[kept]].sum()
