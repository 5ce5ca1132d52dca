"""Agreement between ranks, and their collectives."""

import torch
import torch.distributed as dist

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.vocab import Vocab


@fails("agreement")
class loss_on_rank_0_only(Vocab):
    def reduce(self, losses):
        return super().reduce(losses * (self.shard.rank == 0))


@fails("agreement")
class ranks_differ_in_the_last_bit(Vocab):
    def reduce(self, losses):
        return super().reduce(losses * (1 + self.shard.rank % 2 * torch.finfo(losses.dtype).eps))


@fails("collectives")
class default_group(Vocab):
    def combine(self, tensor, op=dist.ReduceOp.SUM):
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, op)
        return tensor


@fails("collectives")
class all_reduce_of_a_strided_tensor(Vocab):
    def combine(self, tensor, op=dist.ReduceOp.SUM):
        tensor = tensor.transpose(0, -1).contiguous().transpose(0, -1)
        dist.all_reduce(tensor, op, group=self.shard.group)
        return tensor


@fails("collectives")
class ranks_differ_in_the_reduction(Vocab):
    def peak(self, x):
        return self.combine(self.local_peak(x), dist.ReduceOp.MIN if self.shard.rank else dist.ReduceOp.MAX)


@fails("collectives")
class ranks_differ_in_dtype(Vocab):
    def peak(self, x):
        return super().peak(x.double() if self.shard.rank else x).to(x.dtype)


@fails("collectives")
class rank_without_targets_skips_a_collective(Vocab):
    def sums(self, terms, wanted):
        return super().sums(terms, wanted) if self.hit().any() else (terms.sum(-1), wanted.sum(-1))


@fails("collectives")
class async_collective_is_never_waited_for(Vocab):
    def sums(self, terms, wanted):
        both = torch.stack([terms.sum(-1), wanted.sum(-1)])
        dist.all_reduce(both, group=self.shard.group, async_op=True)
        dist.barrier(self.shard.group)  # which is no wait
        return both


@fails("collectives")
class linear_hidden_gradient_is_never_waited_for(Linear):
    def over_ranks(self, to_hidden):
        dist.all_reduce(to_hidden, group=self.shard.group, async_op=True)
        return to_hidden


@fails("loss")
class result_is_read_before_the_wait(Vocab):
    def total(self, shifted):
        total = self.local_total(shifted).contiguous()
        work = dist.all_reduce(total, group=self.shard.group, async_op=True)
        early = total.clone()
        work.wait()
        return early
