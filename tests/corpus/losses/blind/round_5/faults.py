"""Thirty faulty losses, each a small change to a correct one and with the same declaration."""

import math
from typing import ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.blind.round_5.correct import (
    JSD,
    BatchKL,
    ForwardKL,
    FusedLogProbs,
    FusedNextToken,
    LogProbs,
    NextToken,
    RawTopK,
    Reduce,
    RenormalisedTopK,
    ReverseKL,
    Share,
    ZigzagNextToken,
    adapt,
    all_gather,
    all_reduce,
    kl_terms,
)


class OnBackward(torch.autograd.Function):
    """The identity, whose gradient goes through `change`."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


class ScatterGather(torch.autograd.Function):
    """A gather whose backward writes, where it should add."""

    @staticmethod
    def forward(ctx, x, index):
        ctx.shape, ctx.index = x.shape, index
        return x.gather(-1, index)

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).scatter_(-1, ctx.index, grad), None


# Distillation and top k


class OnePeakForBothModels(ForwardKL):
    """Saves a collective by shifting the teacher by the student's maximum."""

    # fp32 logits, and a teacher that lies 100 above the student or 110 below: its exponentials overflow or vanish.
    def student(self, logits, kept):
        x = self.prepare(logits, kept)
        self.student_peak = self.peak(x)
        return self.log_softmax(x)

    def teacher(self, logits, kept):
        shifted = self.prepare(logits, kept) - self.student_peak
        return shifted - self.log_sum(self.result(shifted))


class TeacherCachedByBuffer(ForwardKL):
    """Reuses the teacher's log-probs while it arrives in the same buffer."""

    # Two calls with one teacher tensor that is refilled by `copy_` in between, as a receive buffer is.
    last: ClassVar[dict] = {}

    def teacher(self, logits, kept):
        key = (logits.data_ptr(), logits.shape, logits.stride(), logits.dtype, self.temperature, self.classes)
        hit = self.last.get("key") == key and torch.equal(self.last["kept"], kept)
        if all_reduce(torch.tensor([int(not hit)], device=logits.device), self.group).item():
            self.last.update(key=key, buffer=logits, kept=kept.clone(), value=super().teacher(logits, kept))
        return self.last["value"]


class TeacherProbabilitiesInHalf(ForwardKL):
    """Stores a 16-bit teacher's probabilities in fp16, where the small ones vanish."""

    # bf16, 131,072 classes, a teacher with one logit of 17.5 over zeros, and a student with -1e4 on all the others:
    # each has p = 2.5e-8, which rounds to 0, so the loss is about 0 instead of 33.
    def teacher(self, logits, kept):
        log_p = super().teacher(logits, kept)
        return log_p.exp().half().to(self.work).log() if logits.element_size() == 2 else log_p


class ReverseKLSkipsTeacherMask(ReverseKL):
    """Keeps the forward KL's guard, which drops the classes that the teacher masks."""

    # A class that is -inf in the teacher only: the loss is finite, and may be negative, instead of infinite.
    def terms(self, log_p, log_q):
        gone = log_p == -math.inf
        return kl_terms(log_q.masked_fill(gone, 0), log_p.masked_fill(gone, 0))


class JSDMixtureFloor(JSD):
    """Clamps the mixture's probabilities at 1e-8 before the logarithm."""

    # fp32, 131,072 classes, and equal models with most classes near p = 4e-9: the loss is -5e-4 instead of 0.
    def mixture(self, log_p, log_q):
        return super().mixture(log_p, log_q).clamp_min(math.log(1e-8))


class JSDEndpointShortcut(JSD):
    """Treats a beta near 0 or 1 as the end point, where trainers switch to the plain KL."""

    # beta = 0.01 or 0.99: the loss is a whole KL, some 100 times too large.
    def terms(self, log_p, log_q):
        if self.beta <= 0.01:
            return kl_terms(log_p, log_q)
        if self.beta >= 0.99:
            return kl_terms(log_q, log_p)
        return super().terms(log_p, log_q)


class TopKClampedAtZero(RawTopK):
    """Clamps the truncated KL at 0, as if it could not be negative."""

    # A student with more mass on the teacher's top k than the teacher has: the loss and the gradient are 0.
    def divergence(self, x, log_p, ids, filler):
        return super().divergence(x, log_p, ids, filler).clamp_min(0)


class TopKGradientOverwritten(RawTopK):
    """Scatters the gradient without adding, so other ranks' ids wipe that of the shard's first column."""

    # Two ranks, and a top k that has a shard's first column and, in a later slot, a class of the other rank.
    def pick(self, x, ids):
        local, owned = self.locate(ids, x.shape[-1])
        values = ScatterGather.apply(F.pad(x, (0, 1)), local.masked_fill(~owned, 0))
        return Reduce.apply(values.masked_fill(~owned, 0), self.group)


class TopKCutToShortestList(RenormalisedTopK):
    """Drops every slot that is padding for any token, instead of for all of them."""

    # Lists of different lengths in one batch, padded with -1: the longer ones lose their last classes.
    def divergence(self, x, log_p, ids, filler):
        dropped = filler.reshape(-1, filler.shape[-1]).any(0).expand_as(filler)
        log_p = log_p.masked_fill(dropped, -math.inf).log_softmax(-1)
        return super().divergence(x, log_p, ids, dropped)


class TopKTeacherPowerUnderflows(RenormalisedTopK):
    """Tempers and renormalises the teacher's top k as probabilities, with no shift by their maximum."""

    # fp32, a flat teacher with log-probs near -8, and a temperature of 0.05: exp(-160) is 0, and 0 / 0 is NaN.
    def teacher(self, log_probs):
        weights = self.result(log_probs / self.temperature).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(self.work).log()


# Entropy and log-probs


class EntropyBackwardSkippedOnZeroSum(LogProbs):
    """Skips the entropy's backward when its upstream gradient sums to 0, taking that for unused."""

    # Upstream weights that cancel exactly, such as centred advantages of +1 and -1.
    def entropy(self, x, log_probs, kept):
        entropy = super().entropy(x, log_probs, kept)
        return OnBackward.apply(entropy, lambda grad: torch.zeros_like(grad) if grad.sum() == 0 else grad)


class OnlineEntropyNotRescaled(LogProbs):
    """An online entropy over blocks of 8192 columns rescales the sum of exponentials, but not the weighted sum."""

    # A shard of over 8192 classes whose maximum is not in its first block.
    def entropy(self, x, log_probs, kept):
        if x.shape[-1] <= 8192:
            return super().entropy(x, log_probs, kept)
        blocks = log_probs.split(8192, -1)
        running = torch.cat([self.local_peak(block) for block in blocks], -1).cummax(-1).values
        scales = (running[..., -1:] - running).nan_to_num(nan=0.0, posinf=0.0).exp()
        scales = scales.repeat_interleave(8192, -1)[..., : x.shape[-1]]
        finite = log_probs.masked_fill(log_probs == -math.inf, 0)
        return -self.class_sum(finite.exp() * finite * scales)


class EntropyCappedByLocalWidth(LogProbs):
    """Clamps the entropy at log V, with V taken as the local width times the ranks."""

    # Uneven shards, such as 3 and 7 classes, and nearly flat logits: the narrow rank returns log 6.
    def entropy(self, x, log_probs, kept):
        limit = math.log(max(x.shape[-1], 1) * self.shard.world_size)
        return super().entropy(x, log_probs, kept).clamp_max(limit + 1e-6)


class TemperaturePerSequence(LogProbs):
    """Reads a temperature tensor at each row's first token, as if it were one for each request."""

    # A packed row whose tokens have different temperatures.
    def divisor(self, kept):
        if not torch.is_tensor(self.temperature) or self.temperature.dim() < 2:
            return super().divisor(kept)
        first = self.temperature.detach().to(self.work)[..., :1]
        return first.expand(kept.shape).masked_fill(~kept, 1).unsqueeze(-1)


class InferencePathKeepsPadding(LogProbs):
    """The path for the reference policy, with gradients off, does not mask the vocabulary's padding."""

    # `vocab_size` below the width, under `no_grad` or `inference_mode`.
    def unpad(self, x):
        return super().unpad(x) if torch.is_grad_enabled() else x


class CertainTokensGetNoGradient(LogProbs):
    """Filters the backward by the target's probability, and so loses the entropy's gradient too."""

    # fp32, and a target with p = 0.9995: the entropy's gradient of 4e-3 and the log-prob's of 5e-4 both become 0.
    def outputs(self, logits, target, kept):
        chosen, entropy = super().outputs(logits, target, kept)
        easy = chosen.detach() > -1e-3
        return torch.where(easy, chosen.detach(), chosen), torch.where(easy, entropy.detach(), entropy)


class SecondBackwardDividesAgain(LogProbs):
    """Backward folds the temperature into a saved buffer in place, so a second backward divides by it again."""

    # A temperature other than 1, and two backwards with `retain_graph`, one for each of the two outputs.
    def temper(self, x, kept):
        divisor, saved = self.divisor(kept), {"scale": 1.0}

        def change(grad):
            grad = grad * saved["scale"]
            saved["scale"] = saved["scale"] / divisor
            return grad

        return OnBackward.apply(x, change) / divisor


class HiddenGradientNotSummedForFrozenHead(FusedLogProbs):
    """The hidden gradient's all-reduce overlaps with the weight's gradient, and is skipped along with it."""

    # Two ranks, and a head that requires no gradient, as under LoRA.
    def project(self, hidden, weight, kept):
        if weight.requires_grad:
            return super().project(hidden, weight, kept)
        return self.widen(hidden, kept) @ weight.to(self.work, copy=True).T


class WideHeadCachedByVersion(FusedLogProbs):
    """Caches the widened head by its version counter, which an update through `.data` does not move."""

    # Two calls with the same weight, and `weight.data.copy_(new)` or `weight.data.add_(step)` between them.
    last: ClassVar[dict] = {}

    def project(self, hidden, weight, kept):
        if weight.is_inference():
            return super().project(hidden, weight, kept)
        wide = weight.to(self.work, copy=True)
        if self.last.get("weight") is weight and self.last["version"] == weight._version:
            wide = wide + (self.last["wide"] - wide.detach())
        else:
            self.last.update(weight=weight, version=weight._version, wide=wide.detach())
        return Share.apply(self.widen(hidden, kept), self.group) @ wide.T


class HiddenTailDropped(FusedLogProbs):
    """The product's loop over blocks of 128 hidden features leaves out a last, partial block."""

    # A hidden size over 128 that is no multiple of it, such as 576 or 2880.
    def project(self, hidden, weight, kept):
        size = hidden.shape[-1]
        used = size if size <= 128 else size // 128 * 128
        return super().project(hidden[..., :used], weight[:, :used], kept)


# The batch layout


class NeighbourFromGlobalRank(NextToken):
    """Finds the next `sp` shard from the global rank, as if `sp` were the innermost dimension."""

    # Four ranks as sp 2 x tp 2: global rank 1 is first in its `sp` group, but takes itself for the last.
    def following(self, target, steps):
        size = self.ranks("sp")
        firsts = all_gather(target[:, :1], self.shard.mesh.get_group("sp"))
        firsts = F.pad(firsts, (0, 1), value=self.ignore_index)
        after = dist.get_rank() % size + 1
        return torch.cat([target[:, 1:], firsts[:, after : after + 1]], -1)


class DocumentEndsCachedByCount(NextToken):
    """Caches the mask of the documents' ends by the positions and the number of documents."""

    # Two calls of one length, with as many documents but other boundaries.
    cache: ClassVar[dict] = {}

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        key = (tuple(steps.tolist()), len(self.cu_seqlens))
        if key not in self.cache:
            self.cache[key] = super().ends(steps).tolist()
        return torch.tensor(self.cache[key], dtype=torch.bool, device=steps.device)


class BoundariesFromPositionDrops(NextToken):
    """Finds the documents' ends where the position ids fall, and so misses those of one token."""

    # A document of one token before another: the position ids go 0, 0, and it predicts the next document.
    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        bounds = self.cu_seqlens.to(steps)
        return torch.isin(steps + 1, bounds[1:][bounds.diff() > 1])


class HaloInSixteenBits(NextToken):
    """Sends the label at a shard's edge in a buffer of the logits' dtype."""

    # bf16, sp 2, and a label such as 257 or 1001 at the second shard's first position: it is rounded to another class.
    def following(self, target, steps):
        labels = super().following(target, steps)
        edge = labels[:, -1:]
        sent = edge.to(self.dtype).double().clamp(-(2**31), self.classes - 1).to(edge.dtype)
        return torch.cat([labels[:, :-1], torch.where(edge == self.ignore_index, edge, sent)], -1)


class CountClampedOnEachRank(NextToken):
    """Guards against a zero count before the all-reduce, so a rank with no tokens counts one."""

    # A mean with no `num_tokens`, and a `dp` or `sp` rank whose labels are all ignored.
    def local_count(self, kept):
        return kept.sum().clamp_min(1)


class TotalReducedInInputDtype(NextToken):
    """All-reduces the sum of the losses in the logits' dtype, before it divides by the count."""

    # fp16, and a mean over 8192 tokens with losses of 10: the sum passes 65,504, and the mean is inf.
    def total(self, losses):
        return self.over_tokens(losses.sum().to(self.dtype)).to(self.work)


class TokensPerRankRoundedDown(ZigzagNextToken):
    """Divides the local sum by `num_tokens // ranks`."""

    # A `num_tokens` that is no multiple of dp x sp, such as 7 on two ranks.
    def count(self, kept):
        count = super().count(kept)
        if self.num_tokens is None:
            return count
        ranks = self.ranks("dp") * self.ranks("sp")
        return (count // ranks).clamp_min(1) * ranks


class ZigzagMiddleSeamMasked(ZigzagNextToken):
    """Masks the end of the last rank's first piece, as if the row ended there."""

    # sp 2, no packing, and a label at position S / 2: the position before it has no loss.
    def labels(self, target):
        labels, size = super().labels(target), self.ranks("sp")
        if size > 1 and self.cu_seqlens is None and dist.get_rank(self.shard.mesh.get_group("sp")) == size - 1:
            seam = torch.arange(labels.shape[-1], device=labels.device) == labels.shape[-1] // 2 - 1
            labels = labels.masked_fill(seam, self.ignore_index)
        return labels


class EmptyRankDetachesHead(FusedNextToken):
    """A rank with no labels keeps the graph alive through the hidden states only, and gives the head no gradient."""

    # A rank whose labels are all ignored: the weight's gradient is None instead of 0, so `autograd.grad` raises, and
    # a trainer's all-reduce of it hangs.
    def project(self, hidden, weight, kept):
        return super().project(hidden, weight if kept.any() else weight.detach(), kept)


class NumTokensCappedByMicroBatch(BatchKL):
    """Clamps `num_tokens` to the number of positions in this call, as a sanity bound."""

    # Two micro-batches with few masked tokens, so that `num_tokens` is more than one of them holds.
    def count(self, kept):
        positions = kept.numel() * self.ranks("dp") * self.ranks("sp")
        return super().count(kept).clamp_max(positions)


one_peak_for_both_models = adapt(OnePeakForBothModels)
teacher_cached_by_buffer = adapt(TeacherCachedByBuffer)
teacher_probabilities_in_half = adapt(TeacherProbabilitiesInHalf)
reverse_kl_skips_teacher_mask = adapt(ReverseKLSkipsTeacherMask)
jsd_mixture_floor = adapt(JSDMixtureFloor)
jsd_endpoint_shortcut = adapt(JSDEndpointShortcut)
top_k_clamped_at_zero = adapt(TopKClampedAtZero)
top_k_gradient_overwritten = adapt(TopKGradientOverwritten)
top_k_cut_to_shortest_list = adapt(TopKCutToShortestList)
top_k_teacher_power_underflows = adapt(TopKTeacherPowerUnderflows)
entropy_backward_skipped_on_zero_sum = adapt(EntropyBackwardSkippedOnZeroSum)
online_entropy_not_rescaled = adapt(OnlineEntropyNotRescaled)
entropy_capped_by_local_width = adapt(EntropyCappedByLocalWidth)
temperature_per_sequence = adapt(TemperaturePerSequence)
inference_path_keeps_padding = adapt(InferencePathKeepsPadding)
certain_tokens_get_no_gradient = adapt(CertainTokensGetNoGradient)
second_backward_divides_again = adapt(SecondBackwardDividesAgain)
hidden_gradient_not_summed_for_frozen_head = adapt(HiddenGradientNotSummedForFrozenHead)
wide_head_cached_by_version = adapt(WideHeadCachedByVersion)
hidden_tail_dropped = adapt(HiddenTailDropped)
neighbour_from_global_rank = adapt(NeighbourFromGlobalRank)
document_ends_cached_by_count = adapt(DocumentEndsCachedByCount)
boundaries_from_position_drops = adapt(BoundariesFromPositionDrops)
halo_in_sixteen_bits = adapt(HaloInSixteenBits)
count_clamped_on_each_rank = adapt(CountClampedOnEachRank)
total_reduced_in_input_dtype = adapt(TotalReducedInInputDtype)
tokens_per_rank_rounded_down = adapt(TokensPerRankRoundedDown)
zigzag_middle_seam_masked = adapt(ZigzagMiddleSeamMasked)
empty_rank_detaches_head = adapt(EmptyRankDetachesHead)
num_tokens_capped_by_micro_batch = adapt(NumTokensCappedByMicroBatch)
