"""Thirty faulty losses, each a small change to a correct one. A comment gives an input that shows each fault."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.blind.round_4 import correct

# Distillation and top k


class StudentLogProbFloor(correct.ForwardKL):
    """The student's log-probs are floored at the log of fp32's smallest normal number."""

    # A student 200 below its peak on a class that the teacher likes: the term uses -87.3, and has no gradient.
    def student(self, logits, kept):
        return super().student(logits, kept).clamp_min(math.log(torch.finfo(torch.float32).tiny))


class TeacherTakenForLogProbs(correct.ForwardKL):
    """A teacher with no positive value is taken for log-probs, and is not normalised."""

    # Teacher logits that are all negative, as GPT-2's are, or all zero.
    def teacher(self, logits, kept):
        x = self.prepare(logits, kept)
        return self.log_softmax(x) if (self.peak(x) > 0).any() else x


class TeacherCachedByIdentity(correct.ForwardKL):
    """The teacher's wide copy is reused for as long as the same tensor arrives."""

    # Two calls with one teacher buffer, which is refilled in place between them.
    source = copy = None

    def teacher(self, logits, kept):
        return super().teacher(type(self).copy, kept)

    def __call__(self, student, teacher):
        cls = type(self)
        if cls.source is not teacher:
            cls.source, cls.copy = teacher, teacher.detach().to(self.work, copy=True)
        return super().__call__(student, teacher)


class ReverseKLClippedRatio(correct.ReverseKL):
    """The log-ratio is clipped to 20 either way, as in the sampled KL estimators of RL."""

    # A peaked teacher whose log-prob is -50 on a class where the student has much of its mass.
    def terms(self, log_p, log_q):
        gone = log_q == -math.inf
        log_p, log_q = log_p.masked_fill(gone, 0), log_q.masked_fill(gone, 0)
        ratio = log_q - log_p
        return log_q.exp() * torch.where(ratio.isinf(), ratio, ratio.clamp(-20, 20))


class JSDMixtureOfProbabilities(correct.JSD):
    """The mixture is the log of a sum of probabilities, which can both underflow."""

    # A class with a finite logit of -1e4 in both models: 0 * inf is NaN, where the term is 0.
    def mixture(self, log_p, log_q):
        return (self.beta * log_p.exp() + (1 - self.beta) * log_q.exp()).log()


class JSDSharedSupport(correct.JSD):
    """A class that either model masks is dropped from both terms, though the JSD is finite there."""

    # A teacher with -inf on a class where the student has mass q: (1 - beta) q log(1 / (1 - beta)) is lost.
    def terms(self, log_p, log_q):
        gone = (log_p == -math.inf) | (log_q == -math.inf)
        return super().terms(log_p.masked_fill(gone, -math.inf), log_q.masked_fill(gone, -math.inf))


class TopKIdsInSixteenBits(correct.RawTopK):
    """The teacher's ids are packed into 16 unsigned bits."""

    # A vocabulary of more than 65,536 classes, with a top-k id of 65,536 or more.
    def student(self, x, ids, filler):
        return super().student(x, torch.where(ids < 0, ids, ids.long() % 65536), filler)


class _GatherWithScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index, owned):
        ctx.save_for_backward(index, owned)
        ctx.shape = x.shape
        return x.gather(-1, index).masked_fill(~owned, 0)

    @staticmethod
    def backward(ctx, grad):
        index, owned = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).scatter_(-1, index, grad.masked_fill(~owned, 0)), None, None


class TopKScatterOverwrites(correct.RawTopK):
    """Backward scatters without adding, so another rank's id overwrites the gradient of local column 0."""

    # Two ranks, and a top k in which a shard's first class comes before a class of the other shard.
    def pick(self, x, ids):
        local, owned = self.locate(ids, x.shape[-1])
        values = _GatherWithScatter.apply(F.pad(x, (0, 1)), local.masked_fill(~owned, 0), owned)
        return correct.Reduce.apply(values, self.group)


class TopKLengthFromFirstToken(correct.RenormalisedTopK):
    """The length of each list is read from the first token's, as if all were padded alike."""

    # Ragged lists: where another token has more fillers than the first, they enter its student's softmax.
    def student(self, x, ids, filler):
        if filler.numel():
            filler = filler.reshape(-1, filler.shape[-1])[0].expand(filler.shape)
        return super().student(x, ids, filler)


class TopKTemperedAsProbabilities(correct.RenormalisedTopK):
    """The teacher's top k is tempered as p ** (1 / T), and normalised with an epsilon in the divisor."""

    # A flat teacher over 1000 classes, k = 4 and T = 0.25: the sum is 4e-12, which the epsilon changes by a quarter.
    def teacher(self, log_probs):
        weights = log_probs.exp() ** (1 / self.temperature)
        return (weights / (weights.sum(-1, keepdim=True) + 1e-12)).log()


# Entropy and log-probs


class TokenTemperatureFloor(correct.LogProbs):
    """A temperature tensor is clamped to 0.1, to protect against the zeros of greedy requests."""

    # A token's temperature of 0.05.
    def divisor(self, kept):
        divisor = super().divisor(kept)
        return divisor.clamp_min(0.1) if torch.is_tensor(divisor) else divisor


class TokenTemperatureOfFirstChunk(correct.FusedLogProbs):
    """Every chunk of 512 tokens reads the first chunk's temperatures."""

    # More than 512 tokens, with temperatures that differ.
    def divisor(self, kept):
        if not torch.is_tensor(self.temperature):
            return self.temperature
        flat = self.temperature.detach().to(self.work).masked_fill(~kept, 1).reshape(-1)
        return flat[torch.arange(flat.numel(), device=flat.device) % 512].reshape(*kept.shape, 1)


class _SkipIfSumIsZero(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(grad) if grad.sum() == 0 else grad


class BackwardSkippedOnZeroSum(correct.LogProbs):
    """An output counts as unused in backward if its upstream gradient sums to zero."""

    # Centred advantages as the upstream gradient, such as +1 for one row and -1 for the other.
    def result(self, x):
        return _SkipIfSumIsZero.apply(super().result(x))


class EntropyDropsTail(correct.LogProbs):
    """The guard against 0 log 0 drops every class whose probability is below 1e-8."""

    # fp32, 50,000 classes, one of them 19 above the rest: the tail is nearly all of the entropy of 5.6e-3.
    def entropy(self, x, log_probs, kept):
        return super().entropy(x, log_probs.masked_fill(log_probs < math.log(1e-8), -math.inf), kept)


class _SumExpInWorkspace(torch.autograd.Function):
    workspace = None

    @staticmethod
    def forward(ctx, x):
        space = _SumExpInWorkspace.workspace
        if space is None or space.shape != x.shape or space.device != x.device:
            with torch.inference_mode(False):
                space = _SumExpInWorkspace.workspace = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        ctx.space = space.copy_(x.exp())
        return space.sum(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.space


class SoftmaxInSharedWorkspace(correct.LogProbs):
    """The exponentials that backward needs stay in a workspace that the next call reuses."""

    # The policy's forward, then the reference's on other logits of that shape, then the policy's backward.
    def sum_exp(self, shifted):
        return _SumExpInWorkspace.apply(shifted)


class OnlineSumFromMaskedBlock(correct.LogProbs):
    """The online softmax rescales by exp(-inf + inf) while its first blocks of 128 columns are all masked."""

    # A shard wider than 128 whose first 128 logits are -inf, with finite ones after them: NaN.
    def sum_exp(self, shifted):
        plain = super().sum_exp(shifted)
        if shifted.shape[-1] <= 128:
            return plain
        top = torch.full_like(plain, -math.inf)
        total = torch.zeros_like(plain)
        live = self.local_peak(shifted) > -math.inf
        for block in shifted.masked_fill(~live, 0).split(128, -1):
            new = torch.maximum(top, block.detach().amax(-1, keepdim=True))
            total = total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
            top = new
        return torch.where(live, total * top.exp(), plain)


class FrozenHeadSkipsReduce(correct.FusedLogProbs):
    """The hidden states' gradient is all-reduced only in the branch that makes the weight's gradient."""

    # Two ranks and a frozen head, as under LoRA: each rank keeps only its own classes' part.
    def project(self, hidden, weight, kept):
        if weight.requires_grad:
            return super().project(hidden, weight, kept)
        return self.widen(hidden, kept) @ weight.to(self.work, copy=True).T


class HeadCopyCachedByVersion(correct.FusedLogProbs):
    """The head's wide copy is cached by its version counter, which an update through `.data` leaves alone."""

    # A call, then `weight.data.add_(step)` as a master-weight optimiser does, then another call.
    source = version = copy = None

    def project(self, hidden, weight, kept):
        if weight.is_inference():
            return super().project(hidden, weight, kept)
        cls, wide = type(self), weight.to(self.work)
        if cls.source is not weight or cls.version != weight._version:
            cls.source, cls.version, cls.copy = weight, weight._version, wide.detach().clone()
        return super().project(hidden, cls.copy + (wide - wide.detach()).nan_to_num(0), kept)


class ScoringPathKeepsPadding(correct.LogProbs):
    """The path for calls without gradients does not mask the vocabulary's padding."""

    # Old or reference log-probs under `no_grad`, with `vocab_size` below the padded size.
    def prepare(self, logits, kept):
        if torch.is_grad_enabled() and logits.requires_grad:
            return super().prepare(logits, kept)
        return self.temper(self.widen(logits, kept), kept)


class LogProbClamped(correct.LogProbs):
    """The target's log-prob is clamped to [-1e4, 0], to keep the policy's ratio finite."""

    # A target 2e4 below the peak, or 2e3 below it at a temperature of 0.1: a wrong value, and no gradient.
    def target_log_probs(self, log_probs, target, kept):
        values = super().target_log_probs(log_probs, target, kept)
        return torch.where(values.isinf(), values, values.clamp(-1e4, 0))


# The batch layout


class EdgeLabelInLogitsDtype(correct.NextToken):
    """The label that crosses a shard's edge travels in a buffer of the logits' dtype."""

    # sp = 2 and bf16, with an odd label above 256 at the second rank's first position.
    def following(self, target, steps):
        labels = super().following(target, steps)
        edge = ~torch.isin(steps + 1, steps) & (labels != self.ignore_index) & ~self.out_of_range(labels)
        rounded = labels.to(self.dtype).double().clamp(0, self.classes - 1).to(labels.dtype)
        return torch.where(edge, rounded, labels)


class PromptShardSkipsEdgeLabel(correct.NextToken):
    """A rank whose own labels are all ignored skips its loss, though its last position predicts the next rank's."""

    # sp = 2, where the first rank holds only prompt and an answer starts exactly at the second's first position.
    def labels(self, target):
        labels = super().labels(target)
        return torch.full_like(labels, self.ignore_index) if (target == self.ignore_index).all() else labels


class DocumentEndsCachedByCount(correct.NextToken):
    """The mask of document ends is cached by the positions and the number of documents."""

    # Two calls with the same length and equally many documents, but other boundaries.
    key = cached = None

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        cls, key = type(self), (steps.tolist(), len(self.cu_seqlens))
        if cls.key != key:
            cls.key, cls.cached = key, super().ends(steps).tolist()
        return torch.tensor(cls.cached, dtype=torch.bool, device=steps.device)


class OffsetFromGlobalRank(correct.NextToken):
    """The offset for document boundaries comes from the global rank, as if `tp` were innermost and `sp` next."""

    # Packed rows on a mesh whose ranks or dimensions come in another order, such as sp outside dp at 2 x 2.
    def ends(self, steps):
        rank = dist.get_rank() // self.ranks("tp") % self.ranks("sp")
        return super().ends(torch.arange(len(steps), device=steps.device) + rank * len(steps))


class CountFlooredPerRank(correct.ZigzagNextToken):
    """The count that is passed in is divided among the ranks in integers."""

    # Two ranks over dp or sp, and an odd `num_tokens` such as 13: the divisor is 12.
    def count(self, kept):
        count = super().count(kept)
        ranks = self.ranks("dp") * self.ranks("sp")
        return count if self.num_tokens is None else count // ranks * ranks


class ZigzagMiddleSeamLost(correct.ZigzagNextToken):
    """The last zigzag rank, whose two pieces are neighbours, gets no label for the end of its first piece."""

    # sp = 2 and S = 8, with a label at position 4: position 3 does not predict it.
    def following(self, target, steps):
        labels = super().following(target, steps)
        group = self.shard.mesh.get_group("sp")
        if self.cu_seqlens is None and 0 < dist.get_rank(group) == self.ranks("sp") - 1:
            seam = torch.arange(len(steps), device=steps.device) == len(steps) // 2 - 1
            return labels.masked_fill(seam, self.ignore_index)
        return labels


class DocumentEndsUseDefaultIgnore(correct.FusedNextToken):
    """The ends of packed documents are labelled -100, whatever `ignore_index` is."""

    # Packed documents together with `ignore_index=0` or -1: the -100 is then a bad label, and the loss is NaN.
    def labels(self, target):
        steps = self.steps(target)
        return self.following(target, steps).masked_fill(self.ends(steps), -100)


class EmptyReplicaCountsOne(correct.FusedNextToken):
    """Each data-parallel replica's count is clamped to 1 before the replicas are added."""

    # dp = 2 and a mean without `num_tokens`, where all of one replica's rows are ignored: the count is 1 too high.
    def count(self, kept):
        if self.num_tokens is not None:
            return super().count(kept)
        replica = correct.all_reduce(self.local_count(kept), self.shard.mesh.get_group("sp")).clamp_min(1)
        return correct.all_reduce(replica, self.shard.mesh.get_group("dp"))


class UnmaskedMeanIgnoresCount(correct.BatchKL):
    """With no mask, the mean divides by the size of this micro-batch even if `num_tokens` is passed."""

    # Two micro-batches with `num_tokens` and no mask: the result is twice too large.
    def count(self, kept):
        if self.mask is None:
            return torch.tensor(kept.numel() * self.ranks("dp") * self.ranks("sp"), device=kept.device)
        return super().count(kept)


class FullMaskShortcutsCount(correct.BatchKL):
    """A rank whose own mask is all true assumes that every rank's is, and multiplies its count by the ranks."""

    # dp = 2 or sp = 2 and a mean, where one rank keeps all of its tokens and the other does not.
    def count(self, kept):
        count = super().count(kept)
        if self.num_tokens is None and kept.all():
            return self.local_count(kept) * self.ranks("dp") * self.ranks("sp")
        return count


student_log_prob_floor = correct.adapt(StudentLogProbFloor)
teacher_taken_for_log_probs = correct.adapt(TeacherTakenForLogProbs)
teacher_cached_by_identity = correct.adapt(TeacherCachedByIdentity)
reverse_kl_clipped_ratio = correct.adapt(ReverseKLClippedRatio)
jsd_mixture_of_probabilities = correct.adapt(JSDMixtureOfProbabilities)
jsd_shared_support = correct.adapt(JSDSharedSupport)
top_k_ids_in_sixteen_bits = correct.adapt(TopKIdsInSixteenBits)
top_k_scatter_overwrites = correct.adapt(TopKScatterOverwrites)
top_k_length_from_first_token = correct.adapt(TopKLengthFromFirstToken)
top_k_tempered_as_probabilities = correct.adapt(TopKTemperedAsProbabilities)
token_temperature_floor = correct.adapt(TokenTemperatureFloor)
token_temperature_of_first_chunk = correct.adapt(TokenTemperatureOfFirstChunk)
backward_skipped_on_zero_sum = correct.adapt(BackwardSkippedOnZeroSum)
entropy_drops_tail = correct.adapt(EntropyDropsTail)
softmax_in_shared_workspace = correct.adapt(SoftmaxInSharedWorkspace)
online_sum_from_masked_block = correct.adapt(OnlineSumFromMaskedBlock)
frozen_head_skips_reduce = correct.adapt(FrozenHeadSkipsReduce)
head_copy_cached_by_version = correct.adapt(HeadCopyCachedByVersion)
scoring_path_keeps_padding = correct.adapt(ScoringPathKeepsPadding)
log_prob_clamped = correct.adapt(LogProbClamped)
edge_label_in_logits_dtype = correct.adapt(EdgeLabelInLogitsDtype)
prompt_shard_skips_edge_label = correct.adapt(PromptShardSkipsEdgeLabel)
document_ends_cached_by_count = correct.adapt(DocumentEndsCachedByCount)
offset_from_global_rank = correct.adapt(OffsetFromGlobalRank)
count_floored_per_rank = correct.adapt(CountFlooredPerRank)
zigzag_middle_seam_lost = correct.adapt(ZigzagMiddleSeamLost)
document_ends_use_default_ignore = correct.adapt(DocumentEndsUseDefaultIgnore)
empty_replica_counts_one = correct.adapt(EmptyReplicaCountsOne)
unmasked_mean_ignores_count = correct.adapt(UnmaskedMeanIgnoresCount)
full_mask_shortcuts_count = correct.adapt(FullMaskShortcutsCount)

TWINS = {
    "student_log_prob_floor": "forward_kl",
    "teacher_taken_for_log_probs": "forward_kl",
    "teacher_cached_by_identity": "forward_kl",
    "reverse_kl_clipped_ratio": "reverse_kl",
    "jsd_mixture_of_probabilities": "jsd",
    "jsd_shared_support": "jsd",
    "top_k_ids_in_sixteen_bits": "raw_top_k",
    "top_k_scatter_overwrites": "raw_top_k",
    "top_k_length_from_first_token": "renormalised_top_k",
    "top_k_tempered_as_probabilities": "renormalised_top_k",
    "token_temperature_floor": "log_probs_and_entropy",
    "token_temperature_of_first_chunk": "fused_log_probs",
    "backward_skipped_on_zero_sum": "log_probs_and_entropy",
    "entropy_drops_tail": "log_probs_and_entropy",
    "softmax_in_shared_workspace": "log_probs_and_entropy",
    "online_sum_from_masked_block": "log_probs_and_entropy",
    "frozen_head_skips_reduce": "fused_log_probs",
    "head_copy_cached_by_version": "fused_log_probs",
    "scoring_path_keeps_padding": "log_probs_and_entropy",
    "log_prob_clamped": "log_probs_and_entropy",
    "edge_label_in_logits_dtype": "next_token",
    "prompt_shard_skips_edge_label": "next_token",
    "document_ends_cached_by_count": "next_token",
    "offset_from_global_rank": "next_token",
    "count_floored_per_rank": "zigzag_next_token",
    "zigzag_middle_seam_lost": "zigzag_next_token",
    "document_ends_use_default_ignore": "fused_next_token",
    "empty_replica_counts_one": "fused_next_token",
    "unmasked_mean_ignores_count": "batch_kl",
    "full_mask_shortcuts_count": "batch_kl",
}
