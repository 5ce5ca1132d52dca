"""Faulty losses for RL and multi-token prediction, each a small edit of a correct one."""

import math

import torch
import torch.distributed as dist

from tests.corpus.losses.blind.round_3.correct import adapt, all_reduce
from tests.corpus.losses.blind.round_7.correct import (
    Ahead,
    CandidateLogProbs,
    FusedCandidateLogProbs,
    SequenceMean,
    ZigzagAhead,
    ZigzagSequenceMean,
)


class MaskBeforeCap(CandidateLogProbs):
    """Masks the other classes before the soft cap, which brings their -inf back as -c.

    Logits [0, 1, 2, 3], target 3, candidates {2, 3}, softcap 2: classes 0 and 1 each add exp(-2) to the sum.
    """

    def scores(self, logits, kept, allowed):
        x = self.widen(logits, kept).masked_fill(~allowed, -math.inf)
        return self.unpad(self.cap(self.temper(x, kept)))


class PeakOfAllClasses(CandidateLogProbs):
    """Shifts by the whole vocabulary's maximum, so the candidates' sum underflows if all of them lie far below it.

    fp32 logits [15, 1, 2, 3], target 3, candidates {2, 3}, temperature 0.1: the log-prob is +inf, not -4.5e-5.
    """

    def scores(self, logits, kept, allowed):
        self.unrestricted = self.unpad(self.cap(self.temper(self.widen(logits.detach(), kept), kept)))
        return super().scores(logits, kept, allowed)

    def peak(self, x):
        return super().peak(self.unrestricted)

    def sum_exp(self, shifted):
        return self.result(shifted).exp().to(self.work).sum(-1, keepdim=True)


class OneBlockOfCandidates(CandidateLogProbs):
    """Reads the target and one block of 256 candidates, which is enough for a top k but not for a wide top p.

    400 equal logits, candidates 0 to 299, target 0: the log-prob is -log(256), not -log(300).
    """

    def members(self, target, width):
        ids = torch.cat([self.candidates[..., :256], target.long().unsqueeze(-1)], -1)
        local, owned = self.locate(ids, width)
        marks = local.new_zeros(*target.shape, width + 1)
        return marks.scatter(-1, local.masked_fill(~owned, width), 1)[..., :width] > 0


class WideListMeansNoFilter(FusedCandidateLogProbs):
    """Takes a k of at least the number of classes to mean that sampling kept them all, and forgets the padding.

    Logits [0, 1, 2, 3], target 3, candidates [2, 3, -1, -1]: the log-prob is -0.4402, not -0.3133.
    """

    def members(self, target, width):
        members = super().members(target, width)
        return torch.ones_like(members) if self.candidates.shape[-1] >= self.classes else members


class PromptCandidatesValidated(FusedCandidateLogProbs):
    """Checks the candidates of ignored tokens for range and repeats too, and then makes every result NaN.

    Targets [-100, 3] and candidates [[0, 0], [2, 3]], from a buffer of zeros: the second log-prob is NaN.
    """

    def bad(self, target, kept):
        bad = super().bad(target, kept)
        return bad if self.candidates is None else bad | self.malformed().any()


class NegativeSliceStart(Ahead):
    """Masks each document's tail as `[end - ahead : end]`, which is empty where the start is negative.

    cu_seqlens [0, 2, 8], ahead 3: positions 0 and 1 predict labels 3 and 4, of the next document.
    """

    def ends(self, steps):
        if self.cu_seqlens is None:
            return super().ends(steps)
        tails = steps.new_zeros(len(steps) * self.ranks("sp"), dtype=torch.bool)
        for end in self.cu_seqlens[1:].tolist():
            tails[end - self.ahead : end] = True
        return tails[steps]


class MaskAccumulatesOverRolls(Ahead):
    """Multiplies the loss mask by its roll at each depth, so an ignored label on the way drops a valid one.

    Labels [-100, -100, 1, 2], ahead 2: position 0 should predict the answer's first token, and has no loss.
    """

    def following(self, target, steps):
        whole = self.whole(target, steps)
        labels = whole[:, self.sources(steps)]
        for depth in range(1, self.ahead):
            labels = labels.masked_fill(whole[:, steps + depth] == self.ignore_index, self.ignore_index)
        return labels


class HeadsShareShiftedLabels(Ahead):
    """Keeps the shifted labels of the latest batch for the next call, under a key that leaves out `ahead`.

    The same labels [0, 1, 2, 3] with ahead 1 and then with ahead 2: the second head learns the next token.
    """

    latest = {}

    def labels(self, target):
        labels = super().labels(target)
        boundaries = None if self.cu_seqlens is None else self.cu_seqlens.tolist()
        key = target.tolist(), self.shard.steps.tolist(), boundaries, self.ignore_index, self.ranks("sp")
        if self.latest.get("target") is not target or self.latest["key"] != key:
            self.latest.update(target=target, key=key, labels=labels)
        return self.latest["labels"]


class HaloOfOnePiece(ZigzagAhead):
    """Gets labels only from the zigzag piece that follows, and loses those that lie two pieces on.

    A row of 8 on 2 ranks of `sp`, ahead 3: positions 1 and 3 have no loss.
    """

    def ends(self, steps):
        ends, ranks = super().ends(steps), self.ranks("sp")
        if ranks == 1:
            return ends
        bounds = steps.new_tensor([0, len(steps) * ranks]) if self.cu_seqlens is None else self.cu_seqlens.to(steps)
        document = self.document(steps)
        piece = bounds.diff()[document] // (2 * ranks)
        return ends | ((steps - bounds[document]) % piece.clamp_min(1) + self.ahead >= 2 * piece)


class CountShortenedAgain(ZigzagAhead):
    """Takes `num_tokens` for the main head's count, and subtracts the positions that this head loses.

    Two micro-batches of one row of 8, ahead 2, num_tokens 12: each is divided by 11.
    """

    def count(self, kept):
        count = super().count(kept)
        return count if self.num_tokens is None else count - (self.ahead - 1) * kept.shape[0] * self.ranks("dp")


class DocumentsMergeAcrossRows(SequenceMean):
    """Sums by document index with no offset for the row, so a rank's rows share their packed documents.

    Two rows on one rank, cu_seqlens [0, 2, 4], the second row's first label ignored: 2 sequences, not 4.
    """

    def local_sums(self, values):
        sums = super().local_sums(values)
        return sums if self.cu_seqlens is None else sums.sum(0, keepdim=True)


class NonzeroLossMeansPresent(SequenceMean):
    """Counts the sequences whose summed loss is not 0, and so drops one that is predicted with certainty.

    One row whose targets lead by 50, and one with a mean loss of 2: the result is 2, not 1.
    """

    def present(self, losses, kept, lengths):
        return all_reduce(self.local_sums(losses), self.shard.mesh.get_group("sp")) != 0


class EpsilonInLength(SequenceMean):
    """Guards against an empty sequence by adding 1e-8 to every length.

    fp64 logits and sequences of one token each: the loss and the gradient are too small by a relative 1e-8.
    """

    def shares(self, sums, lengths):
        return sums / (lengths.to(self.work) + 1e-8)


class LargestShardCount(ZigzagSequenceMean):
    """Counts the sequences with a token on each rank of `sp`, and takes the largest count for that of their union.

    Two rows of 4 on 2 ranks of `sp`, with a loss only at position 0 of one and 1 of the other: twice the mean.
    """

    def present(self, losses, kept, lengths):
        seen = (self.local_sums(kept.long()) > 0).sum()
        return all_reduce(seen, self.shard.mesh.get_group("sp"), dist.ReduceOp.MAX)


class LengthsOfMainHead(ZigzagSequenceMean):
    """Divides every head's sums by the lengths that the sequences have for the next-token head.

    One row of 4 with no ignored label, ahead 2: the sum of its 2 losses is divided by 3.
    """

    def labels(self, target):
        main = Ahead(self.shard, self.dtype, ignore_index=self.ignore_index, cu_seqlens=self.cu_seqlens)
        self.main_kept = main.labels(target) != self.ignore_index
        return super().labels(target)

    def lengths(self, kept):
        return super().lengths(self.main_kept)


mask_before_cap = adapt(MaskBeforeCap)
peak_of_all_classes = adapt(PeakOfAllClasses)
one_block_of_candidates = adapt(OneBlockOfCandidates)
wide_list_means_no_filter = adapt(WideListMeansNoFilter)
prompt_candidates_validated = adapt(PromptCandidatesValidated)
negative_slice_start = adapt(NegativeSliceStart)
mask_accumulates_over_rolls = adapt(MaskAccumulatesOverRolls)
heads_share_shifted_labels = adapt(HeadsShareShiftedLabels)
halo_of_one_piece = adapt(HaloOfOnePiece)
count_shortened_again = adapt(CountShortenedAgain)
documents_merge_across_rows = adapt(DocumentsMergeAcrossRows)
nonzero_loss_means_present = adapt(NonzeroLossMeansPresent)
epsilon_in_length = adapt(EpsilonInLength)
largest_shard_count = adapt(LargestShardCount)
lengths_of_main_head = adapt(LengthsOfMainHead)
