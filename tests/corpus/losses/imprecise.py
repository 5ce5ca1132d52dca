"""Losses whose only fault is not ``wrong``, and a way to put a 16-bit softmax beneath any other."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import conformance
from tests.corpus.losses.reference.distillation import Distillation
from tests.corpus.losses.reference.vocab import Vocab


class NarrowSoftmax:
    """For a ``Vocab``: the exponentials, their sum and the log-probabilities have the input's dtype."""

    def log_p(self, shifted, total):
        return super().log_p(shifted, total).to(self.dtype).to(shifted.dtype)

    def local_total(self, shifted):
        return super().local_total(shifted.to(self.dtype)).to(shifted.dtype)


class NarrowVocab(NarrowSoftmax, Vocab):
    pass


class NarrowDistillation(Distillation):
    def log_softmax(self, x):
        return super().log_softmax(x.to(self.dtype)).to(x.dtype)


def summed(part, group):
    total = part.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total + (part - part.detach()).nan_to_num(0)


@conformance.adapter()
def all_in_16_bits(logits, target, shard):
    """Every op is in the input's dtype, and the log-sum-exp is rounded before the target's logit is subtracted."""
    top = logits.detach().amax(-1).contiguous()
    dist.all_reduce(top, dist.ReduceOp.MAX, group=shard.group)
    lse = top + summed((logits - top[..., None]).exp().sum(-1), shard.group).log()
    hit = torch.arange(shard.start, shard.stop, device=logits.device) == target[..., None]
    return lse - summed(torch.where(hit, logits, 0).sum(-1), shard.group)


@conformance.adapter(
    "batch", mesh_dims={"dp", "sp"}, supports={"ignore_index"}, reductions={"mean"}, conventions={"combine": "mean"}
)
def batch_without_float(logits, target, shard, reduction="mean", ignore_index=-100):
    """PyTorch's own loss in the input's dtype, summed and then divided by the global count."""
    total = F.cross_entropy(logits.flatten(0, 1), target.flatten().long(), ignore_index=ignore_index, reduction="sum")
    dist.all_reduce(count := (target != ignore_index).sum(), group=shard.group)
    return total / count * shard.world_size


class TooLargeInBf16(NarrowVocab):
    def backward(self, *given):
        return super().backward(*given) * (1.25 if self.dtype == torch.bfloat16 else 1)


class TooLargeInFp32(Vocab):
    def backward(self, *given):
        return super().backward(*given) * 1.01


narrow_vocab, narrow_distillation = NarrowVocab.adapter("narrow_vocab"), NarrowDistillation.adapter("narrow_kl")
too_large_in_bf16, too_large_in_fp32 = TooLargeInBf16.adapter(dtypes={"bf16"}), TooLargeInFp32.adapter(dtypes={"fp32"})
