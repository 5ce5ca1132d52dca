"""The plain losses over candidates, with a head that looks further ahead, and with a mean over sequences."""

import math

import torch
import torch.nn.functional as F

from tests.corpus.losses.reference.batch import DECLARATION, Batch, DistilledBatch
from tests.corpus.losses.reference.vocab import Vocab


class Sampled(Vocab):
    declaration = Vocab.declaration | {"supports": Vocab.declaration["supports"] | {"candidates"}}

    def __init__(self, shard, candidates=None, **options):
        super().__init__(shard, **options)
        self.candidates = candidates

    def ids(self):
        return self.candidates

    def is_bad(self, target):
        is_missing = False if self.candidates is None else (self.candidates != target[..., None]).all(-1)
        return super().is_bad(target) | is_missing

    def left_out(self):
        return (self.ids()[..., None] != self.columns).all(-2) & self.kept[..., None]

    def without_padding(self, x):
        x = super().without_padding(x)
        return x if self.candidates is None else x.masked_fill(self.left_out(), -math.inf)


class Ahead(Batch):
    declaration = Batch.declaration | {"supports": DECLARATION["supports"] | {"ahead"}}

    def __init__(self, shard, ahead=1, **options):
        super().__init__(shard, **options)
        self.ahead = ahead

    def shifted(self, whole):
        return F.pad(whole, (0, self.ahead), value=self.ignore_index)[:, self.ahead :]

    def last_steps(self):
        ends = self.cu_seqlens[1:, None].long() - 1 - torch.arange(self.ahead, device=self.steps.device)
        return ends.flatten().clamp(min=0)


class _BySequence:
    def documents(self):
        """``[local positions, documents]``: 1 where the position is in the document."""
        if self.cu_seqlens is None:
            return self.steps.new_ones(len(self.steps), 1).double()
        steps = self.steps[:, None]
        return ((steps >= self.cu_seqlens[:-1]) & (steps < self.cu_seqlens[1:])).double()

    def own_lengths(self):
        return self.kept.double() @ self.documents()

    def lengths(self):
        return self.over(self.own_lengths(), "sp")

    def global_count(self):
        return self.over((self.over(self.own_lengths(), "sp") > 0).sum(), "dp")

    def share(self, losses):
        lengths = (self.lengths() @ self.documents().T).clamp(min=1)
        return super().share((losses / lengths).to(losses.dtype))


class SequenceMean(_BySequence, Batch):
    declaration = Batch.declaration | {"conventions": {"shift": "here", "mean_over": "sequences"}}


class DistilledSequenceMean(_BySequence, DistilledBatch):
    declaration = DistilledBatch.declaration | {"conventions": {"mean_over": "sequences"}}
    declaration["supports"] = declaration["supports"] | {"packed"}

    def __init__(self, shard, cu_seqlens=None, **options):
        super().__init__(shard, **options)
        self.cu_seqlens = cu_seqlens
