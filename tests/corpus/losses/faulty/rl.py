"""Candidates, heads that look further ahead, and means over sequences."""

import torch
import torch.nn.functional as F

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.batch import Batch
from tests.corpus.losses.reference.rl import Ahead, DistilledSequenceMean, Sampled, SequenceMean
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class candidates_are_ignored(Sampled):
    without_padding = Vocab.without_padding


@fails("loss")
class candidates_padding_is_clamped(Sampled):
    def ids(self):
        return self.candidates.clamp(min=0)


@fails("loss")
class candidates_padding_wraps_round(Sampled):
    def ids(self):
        return self.candidates % self.classes


@fails("gradient")
class candidates_of_an_ignored_token_give_nan(Sampled):
    def left_out(self):
        return (self.ids()[..., None] != self.columns).all(-2)


@fails("bad_target")
class candidates_need_not_hold_the_target(Sampled):
    is_bad = Vocab.is_bad


@fails("loss")
class ahead_is_ignored(Ahead):
    shifted, last_steps = Batch.shifted, Batch.last_steps


@fails("loss")
class ahead_has_the_first_heads_count(Ahead):
    def local_count(self):
        first = Batch(self.shard, ignore_index=self.ignore_index, cu_seqlens=self.cu_seqlens)
        first.follows = self.follows
        return (first.labels(self.given.long()) != self.ignore_index).sum()


@fails("loss")
class ahead_crosses_into_the_next_document(Ahead):
    last_steps = Batch.last_steps


@fails("loss")
class ahead_reaches_only_the_next_shard(Ahead):
    def labels(self, target):
        is_far = self.steps + self.ahead >= self.steps[0] + 2 * len(self.steps)
        return super().labels(target).masked_fill(is_far, self.ignore_index)


@fails("loss")
class sequence_length_is_that_of_one_shard(SequenceMean):
    def lengths(self):
        return self.own_lengths()


@fails("loss")
class sequence_mean_is_over_tokens(SequenceMean):
    share, global_count = Batch.share, Batch.global_count


@fails("loss")
class sequence_mean_counts_empty_sequences(SequenceMean):
    def global_count(self):
        return torch.tensor(self.own_lengths().numel() * self.sizes["dp"], device=self.steps.device)


@fails("loss")
class sequence_mean_ignores_packing(DistilledSequenceMean):
    def documents(self):
        return F.one_hot(0 * self.steps, 1).double()
