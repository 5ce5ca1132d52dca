"""A training step: the labels are shifted, each token gets the vocab-parallel loss, and a count is shared."""

import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.reference import Reference, working_dtype
from tests.corpus.losses.reference.distillation import Distillation, TopK
from tests.corpus.losses.reference.vocab import Vocab

DECLARATION = {
    "layout": "batch",
    "mesh_dims": {"dp", "sp", "tp"},
    "supports": {"ignore_index", "packed", "num_tokens", "uneven"},
    "reductions": {"none", "mean", "sum"},
}


class _Tokens(Vocab):
    def is_bad(self, target):
        return torch.zeros_like(self.kept)


class Batch(Reference):
    declaration = DECLARATION | {"conventions": {"shift": "here"}}

    def __init__(self, shard, reduction="none", ignore_index=-100, cu_seqlens=None, num_tokens=None):
        self.shard, self.reduction, self.ignore_index = shard, reduction, ignore_index
        self.cu_seqlens, self.num_tokens, self.steps = cu_seqlens, num_tokens, shard.steps
        self.sizes = dict(zip(shard.mesh.mesh_dim_names, shard.mesh.shape, strict=True))
        self.length = len(self.steps) * self.sizes["sp"]

    def __call__(self, logits, target):
        self.given, labels = target, self.labels(target.long())
        self.kept = labels != self.ignore_index
        bad = self.kept & ((labels < 0) | (labels >= self.shard.total))
        on_tp = dataclasses.replace(self.shard, group=self.shard.mesh.get_group("tp"))
        return self.reduced(_Tokens(on_tp, ignore_index=self.ignore_index)(logits, labels).masked_fill(bad, torch.nan))

    def reduced(self, losses):
        if self.reduction == "none":
            return self.over(self.spread(losses), "sp") if self.follows["result"] == "whole" else losses
        return self.combined(losses.sum() if self.reduction == "sum" else self.share(losses))

    def spread(self, local):
        return local.new_zeros(len(local), self.length).index_copy(1, self.steps, local)

    def over(self, part, *dims):
        """A sum over ranks, of which each then back-propagates the same gradient."""
        total = part.detach().clone(memory_format=torch.contiguous_format)
        for dim in dims:
            dist.all_reduce(total, group=self.shard.mesh.get_group(dim))
        return self.differentiably(part, total)

    def forward(self, part, total):
        return total.clone(), ()

    def backward(self, upstream):
        return upstream, None

    def whole(self, target):
        return target if self.follows["target"] == "whole" else self.over(self.spread(target), "sp")

    def shifted(self, whole):
        return F.pad(whole[:, 1:], (0, 1), value=self.ignore_index)

    def last_steps(self):
        return self.cu_seqlens[1:].long() - 1

    def within_documents(self, labels):
        return labels if self.cu_seqlens is None else labels.index_fill(1, self.last_steps(), self.ignore_index)

    def labels(self, target):
        whole = self.whole(target)
        return (self.within_documents(self.shifted(whole)) if self.follows["shift"] == "here" else whole)[:, self.steps]

    def local_count(self):
        return self.kept.sum()

    def global_count(self):
        return self.over(self.local_count(), "dp", "sp")

    def count(self):
        return self.global_count() if self.num_tokens is None else self.num_tokens

    def share(self, losses):
        """This rank's term of the mean. Over no tokens it is NaN, with a gradient of 0."""
        return torch.where(self.kept, losses, 0).sum() / self.count()

    def replicas(self):
        return self.sizes["dp"] * self.sizes["sp"]

    def combined(self, share):
        if self.follows["combine"] == "same":
            return self.over(share, "dp", "sp")
        return share * self.replicas() if self.follows["combine"] == "mean" else share


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, group):
        ctx.group = group
        return hidden.clone()

    @staticmethod
    def backward(ctx, upstream):
        total = upstream.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


class _LinearHead:
    """Makes this rank's logits, in fp32 or better."""

    def logits(self, hidden, weight, bias=None):
        work = working_dtype(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(self.hidden(hidden.to(work)), self.weight(weight.to(work)))
        return logits if bias is None else logits + bias.to(work)

    def hidden(self, hidden):
        is_summed = self.follows["hidden_grad"] == "summed"
        return _SummedGradient.apply(hidden, self.shard.mesh.get_group("tp")) if is_summed else hidden

    def weight(self, weight):
        return weight


class FusedBatch(_LinearHead, Batch):
    declaration = Batch.declaration | {"head": "linear", "supports": DECLARATION["supports"] | {"bias"}}

    def __init__(self, shard, bias=None, **options):
        super().__init__(shard, **options)
        self.bias = bias

    def __call__(self, hidden, weight, target):
        return super().__call__(self.logits(hidden, weight, self.bias), target)


class DistilledBatch(Batch):
    """Each token gets the vocab-parallel divergence, and the count is shared in the same way."""

    declaration = DECLARATION | {
        "operation": "distillation",
        "supports": {"temperature", "softcap", "mask", "num_tokens", "uneven"},
    }
    tokens = Distillation

    def __init__(self, shard, reduction="none", mask=None, num_tokens=None, **options):
        super().__init__(shard, reduction, num_tokens=num_tokens)
        self.mask, self.options = mask, options

    def __call__(self, student, *teacher):
        self.kept = student.new_ones(student.shape[:-1], dtype=torch.bool) if self.mask is None else self.mask
        tp = self.shard.mesh.get_group("tp")
        tokens = self.tokens(dataclasses.replace(self.shard, group=tp, rank=tp.rank()), mask=self.kept, **self.options)
        tokens.follows = self.follows
        return self.reduced(tokens(student, *teacher))


class FusedDistilledBatch(_LinearHead, DistilledBatch):
    declaration = DistilledBatch.declaration | {"head": "linear"}

    def __call__(self, hidden, weight, teacher_hidden, teacher_weight):
        teacher = self.logits(teacher_hidden.detach(), teacher_weight.detach())
        return super().__call__(self.logits(hidden, weight), teacher)


class FusedTopKBatch(_LinearHead, DistilledBatch):
    declaration = FusedDistilledBatch.declaration | {
        "operation": "top_k_distillation",
        "supports": DistilledBatch.declaration["supports"] - {"softcap"},
    }
    tokens = TopK

    def __call__(self, hidden, weight, log_probs, ids):
        is_bad = ((ids < 0) | (ids >= self.shard.total)).any(-1, keepdim=True)  # which must spoil every rank's mean
        logits = self.logits(hidden, weight) + torch.where(is_bad, torch.nan, 0)
        return super().__call__(logits, log_probs, ids.clamp(0, self.shard.total - 1))
