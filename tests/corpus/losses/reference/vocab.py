"""A vocab-parallel loss with three all-reduces."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.reference import Reference, working_dtype

OPTIONS = {"ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"}
DECLARATION = {"supports": OPTIONS | {"token_temperature", "uneven", "padded"}, "reductions": {"none", "mean", "sum"}}


class Vocab(Reference):
    declaration = DECLARATION

    def __init__(self, shard, reduction="none", ignore_index=-100, class_weight=None, vocab_size=None,
                 label_smoothing=0.0, temperature=1.0, softcap=None, z_loss=0.0):  # fmt: skip
        self.shard, self.reduction, self.ignore_index, self.class_weight = shard, reduction, ignore_index, class_weight
        self.classes, self.eps, self.softcap, self.z_loss = vocab_size or shard.total, label_smoothing, softcap, z_loss
        self.temperature = temperature[..., None] if torch.is_tensor(temperature) else temperature
        self.columns = torch.arange(shard.start, shard.stop, device=shard.device)

    def __call__(self, logits, target):
        self.dtype, self.target = logits.dtype, target.long()
        self.kept = self.keeps(self.target)
        if self.is_bad(self.target)[self.kept].any():
            raise IndexError("a class id is out of range")
        self.weight = logits.new_zeros(self.shard.total, dtype=self.work(logits))
        self.weight[: self.classes] = 1 if self.class_weight is None else self.class_weight
        return self.reduce(self.differentiably(logits))

    def work(self, logits):
        return working_dtype(logits)

    def keeps(self, target):
        return target != self.ignore_index

    def is_bad(self, target):
        return (target < 0) | (target >= self.classes)

    def reduce(self, losses):
        if self.reduction == "none":
            return losses
        total = losses[self.kept].sum()
        return total if self.reduction == "sum" else total / self.count()

    def count(self):
        return self.weight[self.target[self.kept]].sum()

    def forward(self, logits):
        x, slope = self.scores(logits)
        peak = self.peak(x)
        shifted = x - peak
        total = self.total(shifted)
        log_p, wanted = self.log_p(shifted, total), self.wanted()
        loss, mass = self.sums(self.terms(wanted, log_p), wanted)
        if self.z_loss:
            lse = self.lse(peak, total)
            loss, mass = loss + self.z_loss * lse * lse, mass + 2 * self.z_loss * lse
        return loss.clone(), (log_p.exp(), wanted, mass, slope)

    def backward(self, upstream, softmax, wanted, mass, slope):
        return (softmax * mass[..., None] - wanted) * slope * upstream[..., None]

    def combine(self, tensor, op=dist.ReduceOp.SUM):
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, op, group=self.shard.group)
        return tensor

    def scores(self, logits):
        x = logits.to(self.weight.dtype) / self.temperature
        slope = torch.ones_like(x) / self.temperature
        if self.softcap:
            tanh = torch.tanh(x / self.softcap)
            x, slope = self.softcap * tanh, slope * (1 - tanh * tanh)
        return self.without_padding(x), slope

    def without_padding(self, x):
        return x.masked_fill(self.columns >= self.classes, -math.inf)

    def local_peak(self, x):
        return F.pad(x, (0, 1), value=-math.inf).amax(-1, keepdim=True)

    def peak(self, x):
        return self.combine(self.local_peak(x), dist.ReduceOp.MAX)

    def local_total(self, shifted):
        return shifted.exp().sum(-1, keepdim=True)

    def total(self, shifted):
        return self.combine(self.local_total(shifted))

    def log_p(self, shifted, total):
        return shifted - total.log()

    def hit(self):
        return self.columns == self.target[..., None]

    def smoothed(self, hit):
        return hit * (1 - self.eps) + self.eps / self.classes

    def wanted(self):
        labels = self.smoothed(self.hit().to(self.weight.dtype))
        weighted = labels * self.weight[self.shard.start : self.shard.stop]
        return torch.where(self.kept[..., None] & (labels != 0), weighted, 0)

    def terms(self, wanted, log_p):
        return torch.where(wanted != 0, -wanted * log_p, 0)

    def sums(self, terms, wanted):
        return self.combine(torch.stack([terms.sum(-1), wanted.sum(-1)]))

    def lse(self, peak, total):
        return torch.where(self.kept, (peak + total.log()).squeeze(-1), 0)
