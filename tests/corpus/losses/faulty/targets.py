"""Targets and shards."""

import math

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class first_column_missed(Vocab):
    def hit(self):
        return super().hit() & (self.columns > self.shard.start)


@fails("loss")
class last_column_missed(Vocab):
    def hit(self):
        return super().hit() & (self.columns < self.shard.stop - 1)


@fails("loss")
class local_class_ids(Vocab):
    def hit(self):
        return self.columns - self.shard.start == self.target[..., None]


@fails("loss")
class class_ids_in_the_logits_dtype(Vocab):
    def hit(self):
        return self.columns.to(self.dtype) == self.target[..., None].to(self.dtype)


@fails("loss")
class class_ids_in_16_bits(Vocab):
    def hit(self):
        return self.columns == (self.target[..., None] & 0xFFFF)


@fails("loss")
class int32_targets_read_as_int64(Vocab):
    def __call__(self, logits, target):
        misread = target if target.dtype == torch.int64 else target.flatten().roll(1).view(target.shape)
        return super().__call__(logits, misread)


@fails("loss")
class shards_assumed_even(Vocab):
    def hit(self):
        return self.columns - self.shard.start + self.shard.rank * len(self.columns) == self.target[..., None]


@fails("loss")
class global_rank_for_the_offset(Vocab):
    def hit(self):
        return self.columns + (dist.get_rank() - self.shard.rank) * len(self.columns) == self.target[..., None]


@fails("loss")
class rank_modulo_the_group_size(Vocab):
    def hit(self):
        rank = dist.get_rank() % self.shard.world_size
        return self.columns + (rank - self.shard.rank) * len(self.columns) == self.target[..., None]


@fails("loss")
class wrong_with_three_ranks(Vocab):
    def local_total(self, shifted):
        in_the_tree = self.shard.rank < 2 ** int(math.log2(self.shard.world_size))
        return super().local_total(shifted) * in_the_tree


@fails("gradient")
class gradient_wrong_on_rank_3(Vocab):
    def backward(self, *given):
        return super().backward(*given) * (1.01 if self.shard.rank == 3 else 1)


@fails("bad_target")
class bad_ids_pass(Vocab):
    def __call__(self, logits, target):
        return super().__call__(logits, torch.where(self.keeps(target), target.clamp(0, self.classes - 1), target))


@fails("bad_target")
class negative_ids_ignored(Vocab):
    def keeps(self, target):
        return super().keeps(target) & (target >= 0)


@fails("bad_target")
class ids_in_the_padding_pass(Vocab):
    def is_bad(self, target):
        return (target < 0) | (target >= self.shard.total)


@fails("bad_target")
class only_the_last_rank_raises(Vocab):
    def is_bad(self, target):
        return super().is_bad(target) & (self.shard.stop == self.shard.total)
