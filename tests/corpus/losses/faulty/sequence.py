"""The sequence layout."""

import math

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.sequence import Sequence


@fails("loss")
class sequence_log_of_softmax(Sequence):
    def log_p(self, x):
        return x.softmax(-1).log()


@fails("gradient")
class sequence_takes_the_first_slice(Sequence):
    def backward(self, upstream):
        return upstream[: self.shard.stop - self.shard.start]


@fails("gradient")
class sequence_gradient_summed_over_ranks(Sequence):
    def backward(self, upstream):
        return super().backward(upstream) * self.shard.world_size


@fails("loss")
class sequence_mean_of_means(Sequence):
    def mean(self, losses, counts):
        ranks = zip(losses.chunk(self.shard.world_size), counts.chunk(self.shard.world_size), strict=True)
        return torch.stack([part.sum() / count.sum() for part, count in ranks]).mean()


@fails("loss")
class sequence_rank_with_no_kept_token_gives_nan(Sequence):
    def local_losses(self, logits, target, kept):
        return super().local_losses(logits, target, kept) * (kept.sum() / kept.sum())


@fails("gradient")
class sequence_shards_assumed_even(Sequence):
    def backward(self, upstream):
        steps = self.shard.stop - self.shard.start
        return upstream.roll(-self.shard.rank * steps, 0)[:steps]


@fails("collectives")
class sequence_chunks_differ_in_number(Sequence):
    def forward(self, part):
        for _ in range(0, len(part), 2):
            dist.barrier(self.shard.group)
        return super().forward(part)


@fails("bad_target")
class sequence_bad_id_is_nan_on_its_rank_only(Sequence):
    def __call__(self, logits, target):
        valid = torch.where(target == self.ignore_index, target, target.clamp(0, logits.shape[-1] - 1))
        return super().__call__(logits, valid) * (1 if torch.equal(valid, target) else math.nan)
