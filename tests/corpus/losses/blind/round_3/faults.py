"""Thirty faulty losses. Each has the declaration of its correct twin, and a comment with an input that shows it."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from . import correct
from .correct import Reduce, Share, adapt, all_reduce, kl_terms

WORKSPACES = {}
DOCUMENT_ENDS = {}


def at_least_fp32(dtype):
    return torch.promote_types(dtype, torch.float32)


# Distillation and top k


@adapt
class StudentFlooredAtTiny(correct.ForwardKL):
    """The student's log-probs are floored at the log of fp32's smallest normal number."""

    # Student [0, -200], teacher [0, 0]: about 43 in place of 99.
    def student(self, logits, kept):
        return super().student(logits, kept).clamp_min(math.log(torch.finfo(torch.float32).tiny))


@adapt
class TeacherShiftedByStudentPeak(correct.ForwardKL):
    """To save a collective, the teacher's softmax is stabilised with the student's maximum."""

    # fp32, with the teacher's logits 120 above or below the student's: the sum overflows or is 0.
    def student(self, logits, kept):
        self.student_peak = self.peak(self.prepare(logits, kept))
        return super().student(logits, kept)

    def teacher(self, logits, kept):
        shifted = self.prepare(logits, kept) - self.student_peak
        return shifted - self.log_sum(shifted.to(at_least_fp32(self.dtype)))


@adapt
class TeacherTemperedBeforeUpcast(correct.ForwardKL):
    """The teacher is divided by the temperature in its own dtype, and only then widened."""

    # bf16 logits near 100 at temperature 0.7: each teacher logit moves by up to 0.5.
    def teacher(self, logits, kept):
        return self.log_softmax(self.unpad(self.widen(logits / self.temperature, kept)))


@adapt
class PaddingOnLastRankOnly(correct.ForwardKL):
    """Only the last rank masks the vocabulary's padding."""

    # 16 columns on 4 ranks with vocab_size 10: columns 10 and 11 stay in both softmaxes.
    def unpad(self, x):
        return super().unpad(x) if self.shard.rank == self.shard.world_size - 1 else x


@adapt
class ReverseKLDropsForbiddenClasses(correct.ReverseKL):
    """The forward KL's guard, which skips classes that the teacher masks, is kept for the reverse KL."""

    # Student [0, 0], teacher [0, -inf]: -0.35 in place of infinity.
    def terms(self, log_p, log_q):
        return kl_terms(log_q.masked_fill(log_p == -math.inf, -math.inf), log_p)


@adapt
class MixtureWeightsSwapped(correct.JSD):
    """The mixture gives beta to the student, while the two KLs are weighted as they should be."""

    # beta 0.1 and any teacher that differs from the student.
    def mixture(self, log_p, log_q):
        return super().mixture(log_q, log_p)


@adapt
class MixtureFromProbabilities(correct.JSD):
    """The mixture is the log of a sum of fp32 probabilities, which can both underflow."""

    # fp32, with a finite class 120 below the maximum in both models: log(0) gives an infinite loss.
    def mixture(self, log_p, log_q):
        p, q = (x.to(at_least_fp32(self.dtype)).exp() for x in (log_p, log_q))
        return (self.beta * p + (1 - self.beta) * q).log().to(self.work)


@adapt
class TopKGradientAssumesFullMass(correct.RawTopK):
    """The gradient is q - p, as if the teacher's top k summed to 1."""

    # A flat teacher over 64 classes with k = 4: the loss is right, and the softmax term 16 times too large.
    def divergence(self, x, log_p, ids, filler):
        log_sum = self.log_sum(x - self.peak(x)).squeeze(-1)
        missing = 1 - log_p.exp().sum(-1)
        return super().divergence(x, log_p, ids, filler) + missing * (log_sum - log_sum.detach())


class OverwritingGather(torch.autograd.Function):
    """A gather whose backward assigns where it should add."""

    @staticmethod
    def forward(ctx, x, index):
        ctx.shape = x.shape
        ctx.save_for_backward(index)
        return x.gather(-1, index)

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).scatter_(-1, ctx.saved_tensors[0], grad), None


@adapt
class TopKScatterOverwrites(correct.RenormalisedTopK):
    """Other ranks' ids point at local column 0, and backward's scatter overwrites that column with their zeros."""

    # 2 ranks, with ids that hold a shard's first class and, after it, a class of the other shard.
    def pick(self, x, ids):
        local, owned = self.locate(ids, x.shape[-1])
        values = OverwritingGather.apply(F.pad(x, (0, 1)), local.masked_fill(~owned, 0))
        return Reduce.apply(values.masked_fill(~owned, 0), self.group)


@adapt
class TopKMaskedByProduct(correct.RenormalisedTopK):
    """Other ranks' ids are clamped into the shard, and their logits removed by multiplying with 0."""

    # 2 ranks, a student with -inf in rank 1's first column, and an id on rank 0: NaN.
    def pick(self, x, ids):
        local, owned = self.locate(ids, x.shape[-1])
        values = F.pad(x, (0, 1)).gather(-1, local.clamp(0, max(x.shape[-1] - 1, 0)))
        return Reduce.apply(values * owned, self.group)


# Log-probs and entropy


@adapt
class EntropyGradientUntempered(correct.LogProbs):
    """The entropy's backward lacks the factor 1 / temperature that the log-prob's has."""

    # Temperature 2, with an upstream gradient on the entropy: its part of the gradient is doubled.
    def entropy(self, x, log_probs, kept):
        same = x.clone()
        if same.requires_grad:
            divisor = self.divisor(kept)
            same.register_hook(lambda grad: None if grad is None else grad * divisor)
        return super().entropy(same, self.log_softmax(same), kept)


@adapt
class EntropyFromUnshiftedLogits(correct.LogProbs):
    """The entropy is lse - sum(exp(x - lse) * x) in fp32, which multiplies the lse's rounding by the logits' offset."""

    # fp32 logits of 10,000 plus noise: the entropy is off by up to 5.
    def entropy(self, x, log_probs, kept):
        x = x.to(at_least_fp32(self.dtype))
        peak = self.peak(x)
        lse = peak + self.log_sum(x - peak)
        probs = (x - Share.apply(lse, self.group)).exp()
        return lse.squeeze(-1) - self.class_sum(probs * x.masked_fill(x == -math.inf, 0))


@adapt
class TemperatureOfFirstToken(correct.LogProbs):
    """A temperature tensor is taken to be constant along each sequence."""

    # A temperature that changes along the last token axis.
    def divisor(self, kept):
        if torch.is_tensor(self.temperature) and self.temperature.ndim:
            return self.temperature.detach()[..., :1].to(self.work, copy=True).unsqueeze(-1)
        return super().divisor(kept)


@adapt
class TemperatureInLogitsDtype(correct.LogProbs):
    """A temperature tensor is cast to the dtype of the logits."""

    # bf16 logits, an fp32 temperature tensor of 0.7, and a target 100 below the maximum: off by 0.16.
    def divisor(self, kept):
        divisor = super().divisor(kept)
        return divisor.to(self.dtype).to(self.work) if torch.is_tensor(divisor) else divisor


@adapt
class RunningMaximumStartsAtZero(correct.LogProbs):
    """The running maximum starts at 0 in place of -inf."""

    # fp32 logits that are all below -110: the sum of exponentials is 0.
    def local_peak(self, x):
        return super().local_peak(x).clamp_min(0)

    def sum_exp(self, shifted):
        return super().sum_exp(shifted.to(at_least_fp32(self.dtype))).to(self.work)


@adapt
class TargetsClampedWhenPadded(correct.LogProbs):
    """Targets are clamped to the real vocabulary when it is padded, so that none can pick a -inf column."""

    # vocab_size 10 of 16 columns, and a target of 12 or 99: class 9's log-prob, and no error.
    def target_log_probs(self, log_probs, target, kept):
        if self.classes < self.shard.total:
            target = target.clamp_max(self.classes - 1)
        return super().target_log_probs(log_probs, target, kept)


class WorkspaceSumExp(torch.autograd.Function):
    """A sum of exponentials that keeps them for backward in a buffer that all calls of one shape share."""

    @staticmethod
    def forward(ctx, shifted):
        key = shifted.shape, shifted.device
        if key not in WORKSPACES:
            WORKSPACES.clear()
            WORKSPACES[key] = torch.empty_like(shifted)
        ctx.exp = WORKSPACES[key].copy_(shifted).exp_()
        return ctx.exp.sum(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.exp


@adapt
class ExponentialsInSharedWorkspace(correct.LogProbs):
    """What backward needs lives in a reused buffer, which the next forward overwrites."""

    # Two forwards of one shape with different logits, as for DPO's chosen and rejected, and then the first's backward.
    def sum_exp(self, shifted):
        return WorkspaceSumExp.apply(shifted) if shifted.requires_grad else super().sum_exp(shifted)


@adapt
class FrozenHeadSkipsHiddenReduce(correct.FusedLogProbs):
    """The hidden gradient's all-reduce sits in the branch that computes the weight gradient."""

    # 2 ranks and a head that needs no gradient, as under LoRA: the hidden gradient is partial.
    def project(self, hidden, weight, kept):
        if weight.requires_grad:
            return super().project(hidden, weight, kept)
        return self.widen(hidden, kept) @ weight.to(self.work, copy=True).T


@adapt
class ChunksReuseFirstTemperatures(correct.FusedLogProbs):
    """Every chunk of 512 tokens reads the temperatures from the start of the tensor."""

    # More than 512 tokens, with a temperature for each.
    def divisor(self, kept):
        if not torch.is_tensor(self.temperature) or not self.temperature.ndim:
            return super().divisor(kept)
        flat = self.temperature.detach().to(self.work).flatten()
        return flat[torch.arange(flat.numel(), device=flat.device) % 512].reshape(*kept.shape, 1)


@adapt
class ShardStartFromLocalWidth(correct.FusedLogProbs):
    """A shard's first class is taken to be the rank times the rows of its own weight."""

    # 7 classes split as 4 and 3, and a target of 3 or more.
    def locate(self, ids, width):
        local = ids.long() - self.shard.rank * width
        return local, (local >= 0) & (local < width)


# The batch layout


@adapt
class DocumentEndsFromLocalBoundaries(correct.NextToken):
    """Only boundaries strictly inside the shard are masked, so one at its edge is missed."""

    # sp = 2, 8 positions and cu_seqlens [0, 4, 8]: position 3 predicts the next document.
    def ends(self, steps):
        return super().ends(steps) & (steps != steps[-1:])


@adapt
class DocumentEndsCached(correct.NextToken):
    """The mask of document ends is cached by the positions and the number of documents."""

    # One call with cu_seqlens [0, 3, 8], and then one with [0, 5, 8].
    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        key = tuple(steps.tolist()), len(self.cu_seqlens)
        if key not in DOCUMENT_ENDS:
            DOCUMENT_ENDS.clear()
            DOCUMENT_ENDS[key] = super().ends(steps).tolist()
        return torch.tensor(DOCUMENT_ENDS[key], dtype=torch.bool, device=steps.device)


@adapt
class CountClampedOnEachRank(correct.NextToken):
    """The guard against dividing by 0 comes before the count's all-reduce."""

    # dp = 2, with one rank all ignored and 5 tokens on the other: the mean divides by 6.
    def local_count(self, kept):
        return kept.sum().clamp_min(1)


@adapt
class CountOfNonNegativeLabels(correct.NextToken):
    """The count assumes that ignored labels are negative."""

    # ignore_index 0 and a mean with no num_tokens: ignored tokens and the rows' last positions are counted.
    def labels(self, target):
        self.shifted = super().labels(target)
        return self.shifted

    def local_count(self, kept):
        return (self.shifted >= 0).sum()


@adapt
class LossReducedInInputDtype(correct.NextToken):
    """The summed loss is cast to the input dtype before it is divided by the count."""

    # fp16, with 128 tokens whose losses are near 1000, or 8192 near 10: the sum overflows.
    def total(self, losses):
        total = super().total(losses)
        return total + (total.to(self.dtype).to(self.work) - total).detach()


@adapt
class ZigzagIgnoresDocuments(correct.ZigzagNextToken):
    """Positions are worked out as if the whole row were one zigzag, though each document is split on its own."""

    # sp = 2 and cu_seqlens [0, 8, 16]: rank 0 holds 0, 1, 6, 7, 8, 9, 14, 15, and takes them for 0-3 and 12-15.
    def steps(self, target):
        ranks, rank = self.ranks("sp"), dist.get_rank(self.shard.mesh.get_group("sp"))
        if ranks == 1:
            return super().steps(target)
        pieces = torch.arange(target.shape[1] * ranks, device=target.device).tensor_split(2 * ranks)
        return torch.cat([pieces[rank], pieces[2 * ranks - 1 - rank]])


@adapt
class AverageUndoneByWorldSize(correct.ZigzagNextToken):
    """With num_tokens, the trainer's averaging is undone by the number of all ranks, those of `tp` included."""

    # tp = 2 with num_tokens: the loss and the gradient are doubled.
    def total(self, losses):
        return super().total(losses) if self.num_tokens is None else losses.sum() * self.shard.world_size


@adapt
class IgnoredHiddenStatesReachWeight(correct.FusedNextToken):
    """Ignored tokens get a zero logit gradient, but their hidden states still enter the weight gradient's product."""

    # A NaN hidden state at a position with no loss, as fully masked attention gives: the weight gradient is NaN.
    def project(self, hidden, weight, kept):
        return super().project(hidden, weight, torch.ones_like(kept))


@adapt
class TargetlessShardDropsHiddenGradient(correct.FusedNextToken):
    """A rank whose classes hold none of the targets is taken to add nothing to the hidden gradient."""

    # tp = 2, with all of a rank's labels in the first shard: the second shard's softmax term is lost.
    def labels(self, target):
        labels = super().labels(target)
        self.has_targets = bool(self.locate(labels, self.shard.stop - self.shard.start)[1].any())
        return labels

    def project(self, hidden, weight, kept):
        hidden = Share.apply(self.widen(hidden, kept), self.group)
        if hidden.requires_grad and not self.has_targets:
            hidden = hidden.detach() + 0 * hidden
        return hidden @ weight.to(self.work, copy=True).T


@adapt
class MeanOfDataParallelMeans(correct.BatchKL):
    """Tokens are counted over `sp` only, and the `dp` ranks' means are averaged."""

    # dp = 2, with a mask that keeps 2 tokens on one rank and 10 on the other, and no num_tokens.
    def reduce(self, losses, kept):
        if self.reduction != "mean" or self.num_tokens is not None:
            return super().reduce(losses, kept)
        count = all_reduce(kept.sum(), self.shard.mesh.get_group("sp")).clamp_min(1)
        return self.total(losses / count) / self.ranks("dp")


TWINS = {
    "StudentFlooredAtTiny": "ForwardKL",
    "TeacherShiftedByStudentPeak": "ForwardKL",
    "TeacherTemperedBeforeUpcast": "ForwardKL",
    "PaddingOnLastRankOnly": "ForwardKL",
    "ReverseKLDropsForbiddenClasses": "ReverseKL",
    "MixtureWeightsSwapped": "JSD",
    "MixtureFromProbabilities": "JSD",
    "TopKGradientAssumesFullMass": "RawTopK",
    "TopKScatterOverwrites": "RenormalisedTopK",
    "TopKMaskedByProduct": "RenormalisedTopK",
    "EntropyGradientUntempered": "LogProbs",
    "EntropyFromUnshiftedLogits": "LogProbs",
    "TemperatureOfFirstToken": "LogProbs",
    "TemperatureInLogitsDtype": "LogProbs",
    "RunningMaximumStartsAtZero": "LogProbs",
    "TargetsClampedWhenPadded": "LogProbs",
    "ExponentialsInSharedWorkspace": "LogProbs",
    "FrozenHeadSkipsHiddenReduce": "FusedLogProbs",
    "ChunksReuseFirstTemperatures": "FusedLogProbs",
    "ShardStartFromLocalWidth": "FusedLogProbs",
    "DocumentEndsFromLocalBoundaries": "NextToken",
    "DocumentEndsCached": "NextToken",
    "CountClampedOnEachRank": "NextToken",
    "CountOfNonNegativeLabels": "NextToken",
    "LossReducedInInputDtype": "NextToken",
    "ZigzagIgnoresDocuments": "ZigzagNextToken",
    "AverageUndoneByWorldSize": "ZigzagNextToken",
    "IgnoredHiddenStatesReachWeight": "FusedNextToken",
    "TargetlessShardDropsHiddenGradient": "FusedNextToken",
    "MeanOfDataParallelMeans": "BatchKL",
}
