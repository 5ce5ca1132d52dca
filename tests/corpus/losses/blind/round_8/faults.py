"""Faulty losses over candidates, of a head that predicts ahead, and with a mean over sequences: five of each."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.blind.round_3.correct import adapt, all_reduce
from tests.corpus.losses.blind.round_7.correct import (
    Ahead,
    CandidateLogProbs,
    FusedCandidateLogProbs,
    SequenceMean,
    ZigzagAhead,
    ZigzagSequenceMean,
)


class CandidatesCutToOneBlock(CandidateLogProbs):
    """Reads one block of 128 candidates and the target, and never loops over the rest.

    With 200 equal logits, all of them candidates in order, and the target 0, the log-prob is -log 128, not -log 200.
    """

    def members(self, target, width):
        ids = torch.cat([self.candidates[..., :128], target.long().unsqueeze(-1)], -1)
        local, owned = self.locate(ids, width)
        marks = local.new_zeros(*target.shape, width + 1)
        return marks.scatter(-1, local.masked_fill(~owned, width), 1)[..., :width] > 0


class EntropyTrustsCandidatesFinite(CandidateLogProbs):
    """Guards the entropy's 0 * -inf by the candidates' mask, as if no candidate's logit could be -inf.

    With the logits [0, -inf, 0, 5], the candidates {0, 1, 2} and the target 0, the entropy is NaN, not log 2.
    """

    def scores(self, logits, kept, allowed):
        self.inside = allowed
        return super().scores(logits, kept, allowed)

    def entropy(self, x, log_probs, kept):
        if self.candidates is None:
            return super().entropy(x, log_probs, kept)
        inside = log_probs.masked_fill(~self.inside, 0)
        return -self.class_sum(inside.exp() * inside)


class GreedyTokensUnchecked(CandidateLogProbs):
    """Takes a token with one candidate for a greedy one, whose log-prob is 0, without comparing it with the target.

    With 4 classes, the candidates [2, -1] and the target 3, the log-prob is 0, where NaN or an error is due.
    """

    def outputs(self, logits, target, kept):
        values = super().outputs(logits, target, kept)
        if self.candidates is None:
            return values
        greedy = ((self.candidates >= 0).sum(-1) == 1) & ~self.out_of_range(target)
        return tuple(value.masked_fill(greedy, 0) for value in values)


class ClassZeroCountedAsPadding(FusedCandidateLogProbs):
    """Takes a set's length from `ids > 0`, so a set that has class 0 loses its last candidate.

    With equal logits, the candidates [0, 2, 3] and the target 2, the log-prob is -log 2, not -log 3.
    """

    def members(self, target, width):
        slots = torch.arange(self.candidates.shape[-1], device=target.device)
        used = slots < (self.candidates > 0).sum(-1, keepdim=True)
        local, owned = self.locate(self.candidates, width)
        marks = local.new_zeros(*target.shape, width + 1)
        return marks.scatter(-1, local.masked_fill(~(owned & used), width), 1)[..., :width] > 0


class MaskCachedByBuffer(FusedCandidateLogProbs):
    """Keeps the last call's mask while `candidates` is the same tensor, though a rollout buffer is refilled in place.

    With equal logits and the target 1, call it with the candidates [1, 2, -1], copy [1, 2, 3] into that tensor, and
    call it again: the log-prob is still -log 2, not -log 3.
    """

    last = None, None, None

    def members(self, target, width):
        buffer, columns, mask = MaskCachedByBuffer.last
        if buffer is not self.candidates or columns != (self.shard.start, width):
            mask = super().members(target, width)
            MaskCachedByBuffer.last = self.candidates, (self.shard.start, width), mask
        return mask


class TailSliceGoesNegative(Ahead):
    """Masks each document's tail as `[end - ahead : end]`, which is empty when its start is negative.

    With `cu_seqlens` [0, 1, 8] and `ahead` 2, position 0 predicts the label at 2, in the next document.
    """

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        bounds = self.cu_seqlens.tolist()
        tails = torch.zeros(bounds[-1], dtype=torch.bool, device=steps.device)
        for end in bounds[1:]:
            tails[end - self.ahead : end] = True
        return tails[steps]


class AheadClampedToRow(Ahead):
    """Clamps the distance so that the shifted row is never empty, and so trains a far head on a nearer label.

    With rows of 4 positions and `ahead` 4, position 0 predicts the label at 3, where no position has a loss.
    """

    def labels(self, target):
        self.ahead = min(self.ahead, max(target.shape[1] * self.ranks("sp") - 1, 1))
        return super().labels(target)


class LaterRollsFillWithDefault(Ahead):
    """Passes `ignore_index` to the main head's shift alone; each further shift fills in the default, -100.

    With a row of 8 that is not packed, `ahead` 2 and `ignore_index` -1, the last label is a kept -100: the loss is NaN.
    """

    def whole(self, target, steps):
        shifted_once = super().whole(target, steps)[:, : target.shape[1] * self.ranks("sp") + 1]
        return F.pad(shifted_once, (0, self.ahead - 1), value=-100)


class ZigzagTurnHandsOverOneLabel(ZigzagAhead):
    """Sends `ahead` labels between ranks, but the last rank copies only one from its second piece to its first.

    With a row of 8 on 2 ranks of `sp` and `ahead` 2, position 3 has no loss, where it should predict the label at 5.
    """

    def turns(self, steps):
        """The middle of each local position's document."""
        if self.cu_seqlens is None:
            return len(steps) * self.ranks("sp") // 2
        bounds, document = self.cu_seqlens.to(steps), self.document(steps)
        return (bounds[document] + bounds[document + 1]) // 2

    def following(self, target, steps):
        labels, ranks = super().following(target, steps), self.ranks("sp")
        if ranks == 1 or dist.get_rank(self.shard.mesh.get_group("sp")) < ranks - 1:
            return labels
        turns = self.turns(steps)
        return labels.masked_fill((steps < turns) & (self.sources(steps) > turns), self.ignore_index)


class GivenCountDiscountedAgain(ZigzagAhead):
    """Takes `num_tokens` for the main head's count, and subtracts the `ahead - 1` tokens that each row loses.

    With one row of 8 kept labels, `ahead` 2 and `num_tokens` 6, the sum is divided by 5.
    """

    def count(self, kept):
        count = super().count(kept)
        if self.num_tokens is None:
            return count
        return count - (self.ahead - 1) * kept.shape[0] * self.ranks("dp")


class LengthSpansMaskedTurns(ZigzagSequenceMean):
    """Measures a response from its first kept token to its last, so the masked tool output between them counts.

    With one row of the labels [1, 1, -100, -100, 2, -100, -100, -100] and `ahead` 1, two losses are divided by 4.
    """

    def lengths(self, kept):
        steps, counts = self.steps(kept), super().lengths(kept)
        documents = self.document(steps).expand_as(kept)
        length = len(steps) * self.ranks("sp")

        def largest(values):
            local = torch.zeros_like(counts).scatter_reduce(1, documents, values * kept, "amax")
            return all_reduce(local, self.shard.mesh.get_group("sp"), dist.ReduceOp.MAX)

        stop, start = largest(steps + 1), length - largest(length - steps)
        return (stop - start).clamp_min(0)


class DocumentIdsLackRowOffset(ZigzagSequenceMean):
    """Numbers the packed documents from 0 in every row, so those at the same place in a rank's rows become one.

    With two rows on one rank and `cu_seqlens` [0, 4, 8], whose first documents have the losses [1, 2, 3] and [6]
    and whose second have none, the mean is 3, not 4.
    """

    def local_sums(self, values):
        sums = super().local_sums(values)
        return sums if self.cu_seqlens is None else sums.sum(0, keepdim=True)


class LengthsSentAsBytes(SequenceMean):
    """Casts the lengths to the dtype of the byte mask for their all-reduce, so they wrap at 256.

    With one row of 300 kept tokens, the sum of the losses is divided by 44.
    """

    def lengths(self, kept):
        local = self.local_sums(kept.long()).to(torch.uint8)
        return all_reduce(local, self.shard.mesh.get_group("sp")).long()


class EpsilonInLength(SequenceMean):
    """Guards an empty sequence by adding 1e-8 to every length, which costs fp64 input half of its digits.

    With fp64 logits and one row with one kept token, the loss and the gradient are too small by a relative 1e-8.
    """

    def shares(self, sums, lengths):
        return sums / (lengths.to(sums.dtype) + 1e-8)


class ScaledByActiveReplicas(SequenceMean):
    """Makes up for the trainer's average by the number of `dp` ranks that have a sequence, though it is over all.

    With 2 ranks of `dp`, one of which has only masked rows, the loss and the gradient are half of what they should be.
    """

    def reduce(self, losses, kept):
        active = all_reduce(self.lengths(kept).any().long(), self.shard.mesh.get_group("dp"))
        return super().reduce(losses, kept) * active / self.ranks("dp")


candidates_cut_to_one_block = adapt(CandidatesCutToOneBlock)
entropy_trusts_candidates_finite = adapt(EntropyTrustsCandidatesFinite)
greedy_tokens_unchecked = adapt(GreedyTokensUnchecked)
class_zero_counted_as_padding = adapt(ClassZeroCountedAsPadding)
mask_cached_by_buffer = adapt(MaskCachedByBuffer)
tail_slice_goes_negative = adapt(TailSliceGoesNegative)
ahead_clamped_to_row = adapt(AheadClampedToRow)
later_rolls_fill_with_default = adapt(LaterRollsFillWithDefault)
zigzag_turn_hands_over_one_label = adapt(ZigzagTurnHandsOverOneLabel)
given_count_discounted_again = adapt(GivenCountDiscountedAgain)
length_spans_masked_turns = adapt(LengthSpansMaskedTurns)
document_ids_lack_row_offset = adapt(DocumentIdsLackRowOffset)
lengths_sent_as_bytes = adapt(LengthsSentAsBytes)
epsilon_in_length = adapt(EpsilonInLength)
scaled_by_active_replicas = adapt(ScaledByActiveReplicas)
