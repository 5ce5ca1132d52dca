"""Exact sharded losses for RL and multi-token prediction, in short methods that a fault can override."""

import math

import torch
import torch.nn.functional as F

from tests.corpus.losses.blind.round_3.correct import (
    LogProbs,
    NextToken,
    ZigzagNextToken,
    adapt,
    all_gather,
    all_reduce,
    poison,
)


class CandidateLogProbs(LogProbs):
    """The target's log-prob and the entropy over each token's candidates, from logits."""

    declaration = LogProbs.declaration | {"supports": LogProbs.declaration["supports"] | {"candidates", "softcap"}}

    def __init__(self, shard, dtype, candidates=None, softcap=None, **options):
        super().__init__(shard, dtype, **options)
        self.candidates, self.softcap = candidates, softcap

    def members(self, target, width):
        """Which local classes are among each token's candidates."""
        local, owned = self.locate(self.candidates, width)
        marks = local.new_zeros(*target.shape, width + 1)
        return marks.scatter(-1, local.masked_fill(~owned, width), 1)[..., :width] > 0

    def allowed(self, target, kept, width):
        """The local classes of each token's softmax. An ignored token gets all but the vocabulary's padding."""
        real = torch.arange(width, device=target.device) + self.shard.start < self.classes
        if self.candidates is None:
            return real.expand(*target.shape, width)
        return real & (self.members(target, width) | ~kept.unsqueeze(-1))

    def malformed(self):
        """Which tokens have a candidate that is out of range, or have one twice."""
        ids = self.candidates.sort(-1).values
        twice = (ids[..., 1:] == ids[..., :-1]) & (ids[..., 1:] != -1)
        return (self.out_of_range(ids) & (ids != -1)).any(-1) | twice.any(-1)

    def bad(self, target, kept):
        bad = self.out_of_range(target)
        if self.candidates is not None:
            bad = bad | self.malformed() | (self.candidates != target.unsqueeze(-1)).all(-1)
        return bad & kept

    def cap(self, x):
        return x if self.softcap is None else self.softcap * torch.tanh(x / self.softcap)

    def scores(self, logits, kept, allowed):
        x = self.widen(logits, kept).masked_fill(~allowed, 0)
        return self.cap(self.temper(x, kept)).masked_fill(~allowed, -math.inf)

    def outputs(self, logits, target, kept):
        x = self.scores(logits, kept, self.allowed(target, kept, logits.shape[-1]))
        log_probs, bad = self.log_softmax(x), self.bad(target, kept)
        values = self.target_log_probs(log_probs, target, kept), self.entropy(x, log_probs, kept)
        return tuple(self.result(poison(value, bad).masked_fill(~kept, 0)) for value in values)


class FusedCandidateLogProbs(CandidateLogProbs):
    """The same from hidden states and a head."""

    tensors = 3
    declaration = CandidateLogProbs.declaration | {"layout": "linear"}

    def needed_rows(self, weight, target, kept):
        """The weight, with 0 in the rows that are in no kept token's softmax."""
        needed = self.allowed(target, kept, weight.shape[0]) & kept.unsqueeze(-1)
        return weight.masked_fill(~needed.unsqueeze(0).flatten(0, -2).any(0).unsqueeze(-1), 0)

    def __call__(self, hidden, weight, target):
        kept = target != self.ignore_index
        return self.outputs(self.project(hidden, self.needed_rows(weight, target, kept), kept), target, kept)


class Ahead(NextToken):
    """The cross-entropy of a head that predicts `ahead` positions on, across `sp` and within packed documents."""

    declaration = NextToken.declaration | {"supports": NextToken.declaration["supports"] | {"ahead"}}

    def __init__(self, shard, dtype, ahead=1, **options):
        super().__init__(shard, dtype, **options)
        self.ahead = ahead

    def document(self, steps):
        """The index of each global position's document; a row that is not packed is one document."""
        if self.cu_seqlens is None:
            return torch.zeros_like(steps)
        return (steps.unsqueeze(-1) >= self.cu_seqlens[1:].to(steps)).sum(-1)

    def whole(self, target, steps):
        """The whole rows in order, and then `ahead` ignored labels."""
        group = self.shard.mesh.get_group("sp")
        rows = all_gather(target, group)[:, all_gather(steps, group).argsort()]
        return F.pad(rows, (0, self.ahead), value=self.ignore_index)

    def sources(self, steps):
        """The global position of each local one's label."""
        return steps + self.ahead

    def following(self, target, steps):
        return self.whole(target, steps)[:, self.sources(steps)]

    def ends(self, steps):
        """Which local positions are among the last `ahead` of a packed document."""
        return self.document(steps) != self.document(self.sources(steps))


class ZigzagAhead(Ahead, ZigzagNextToken):
    """The same in zigzag order, for a trainer that averages the ranks' gradients."""

    declaration = Ahead.declaration | {"conventions": ZigzagNextToken.declaration["conventions"]}


class ZigzagSequenceMean(Ahead):
    """A head's mean over sequences in zigzag order; every rank returns the global value."""

    declaration = Ahead.declaration | {
        "reductions": {"mean"},
        "conventions": Ahead.declaration["conventions"] | {"order": "zigzag", "mean_over": "sequences"},
    }

    def local_sums(self, values):
        """This rank's part of each sequence's sum, as [rows, documents]."""
        documents = 1 if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return values.new_zeros(values.shape[0], documents).index_add(1, self.document(self.steps(values)), values)

    def lengths(self, kept):
        return all_reduce(self.local_sums(kept.long()), self.shard.mesh.get_group("sp"))

    def shares(self, sums, lengths):
        """This rank's part of each sequence's mean."""
        return sums / lengths.clamp_min(1)

    def present(self, losses, kept, lengths):
        """Which sequences of this rank's rows have a token with a loss, on any rank."""
        return lengths > 0

    def sequences(self, losses, kept, lengths):
        if self.num_tokens is None:
            return all_reduce(self.present(losses, kept, lengths).sum(), self.shard.mesh.get_group("dp"))
        return torch.as_tensor(self.num_tokens, device=kept.device)

    def reduce(self, losses, kept):
        lengths = self.lengths(kept)
        total = self.total(self.shares(self.local_sums(losses), lengths))
        return total / self.sequences(losses, kept, lengths).clamp_min(1)


class SequenceMean(ZigzagSequenceMean):
    """The mean over sequences of labels that are shifted already, in contiguous order, with averaged gradients."""

    declaration = ZigzagSequenceMean.declaration | {
        "supports": NextToken.declaration["supports"],
        "conventions": {"all_ignored": "zero", "combine": "mean", "mean_over": "sequences"},
    }

    def labels(self, target):
        return target

    def total(self, losses):
        return losses.sum() * (self.ranks("dp") * self.ranks("sp"))


candidate_log_probs = adapt(CandidateLogProbs)
fused_candidate_log_probs = adapt(FusedCandidateLogProbs)
ahead = adapt(Ahead)
zigzag_ahead = adapt(ZigzagAhead)
sequence_mean = adapt(SequenceMean)
zigzag_sequence_mean = adapt(ZigzagSequenceMean)
