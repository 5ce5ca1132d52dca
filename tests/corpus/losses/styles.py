"""Correct losses that talk, save and run in other ways than blocking all-reduces in eager mode."""

import math

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch.distributed.tensor import Replicate
from torch.utils.checkpoint import checkpoint

import conformance
from tests.corpus.losses.reference import working_dtype
from tests.corpus.losses.reference.mesh import Mesh
from tests.corpus.losses.reference.vocab import Vocab


class Functional(Vocab):
    def combine(self, tensor, op=dist.ReduceOp.SUM):
        name = "max" if op == dist.ReduceOp.MAX else "sum"
        return functional.all_reduce(tensor.contiguous(), name, self.shard.group) + 0


class Overlapped(Vocab):
    """Two collectives are in flight at once, and are waited for in the other order."""

    def sums(self, terms, wanted):
        parts = [terms.sum(-1).contiguous(), wanted.sum(-1).contiguous()]
        works = [dist.all_reduce(part, group=self.shard.group, async_op=True) for part in parts]
        works[1].get_future().wait()
        works[0].wait()
        return parts


class Ring(Vocab):
    """Each rank's part goes round the ring, and every rank combines them in the same order."""

    def combine(self, tensor, op=dist.ReduceOp.SUM):
        rank, size, group = self.shard.rank, self.shard.world_size, self.shard.group
        after, before = (dist.get_global_rank(group, (rank + step) % size) for step in (1, -1))
        parts = {rank: tensor.contiguous()}
        for hop in range(size - 1):
            parts[(rank - hop - 1) % size] = arriving = torch.empty_like(parts[rank])
            sending = dist.P2POp(dist.isend, parts[(rank - hop) % size], after, group)
            for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, arriving, before, group)]):
                work.wait()
        stacked = torch.stack([parts[index] for index in range(size)])
        return stacked.amax(0) if op == dist.ReduceOp.MAX else stacked.sum(0)


class SummedPartial(Mesh):
    def __call__(self, logits, target):
        whole = [Replicate() if each.is_partial() else each for each in logits.placements]
        return super().__call__(logits.redistribute(placements=whole), target)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, shard):
        ctx.rank, everyone = shard.rank, part.new_zeros(shard.world_size, *part.shape)
        everyone[shard.rank] = part
        dist.all_reduce(everyone, group=shard.group)
        return everyone

    @staticmethod
    def backward(ctx, upstream):
        return upstream[ctx.rank], None


def _numbers(x, target, start):
    """Of this rank's columns, for each token: the maximum, the sum below it, the target's logit, and if it is here."""
    hit = torch.arange(start, start + x.shape[-1], device=x.device) == target[..., None]
    peak = x.detach().amax(-1).clamp(min=torch.finfo(x.dtype).min)
    return torch.stack([peak, (x - peak[..., None]).exp().sum(-1), torch.where(hit, x, 0).sum(-1), hit.any(-1)])


def _losses(everyone, kept):
    peaks, totals, picks, owners = everyone.unbind(1)
    top = peaks.detach().amax(0)
    losses = (totals * (peaks.detach() - top).exp()).sum(0).log() + (top - picks.sum(0))
    return torch.where(kept, losses.masked_fill(owners.sum(0) != 1, math.nan), 0)


@conformance.adapter("linear", supports={"ignore_index", "bias"}, conventions={"hidden_grad": "partial"})
def checkpointed_chunks(hidden, weight, target, shard, bias=None, ignore_index=-100):
    """Each chunk's collective runs again in backward."""
    work = working_dtype(hidden)

    def chunk(rows, ids, weight, bias):
        numbers = _numbers(F.linear(rows.to(work), weight, bias), ids, shard.start)
        return _losses(_Gathered.apply(numbers, shard), ids != ignore_index)

    rows, ids = hidden.reshape(target.numel(), hidden.shape[-1]), target.reshape(-1)
    weight, bias = weight.to(work), None if bias is None else bias.to(work)
    with torch.autocast(hidden.device.type, enabled=False):
        parts = zip(rows.chunk(3), ids.chunk(3), strict=True)
        return torch.cat([checkpoint(chunk, *part, weight, bias, use_reentrant=False) for part in parts]).view_as(
            target
        )


_compiled_numbers = torch.compile(_numbers, backend="aot_eager", dynamic=True)


@conformance.adapter("vocab", supports={"ignore_index"})
def compiled_inside(logits, target, shard, ignore_index=-100):
    numbers = _compiled_numbers(logits.to(working_dtype(logits)), target, shard.start)
    return _losses(_Gathered.apply(numbers, shard), target != ignore_index)


functional_collectives = Functional.adapter("functional_collectives")
overlapped = Overlapped.adapter("overlapped")
ring = Ring.adapter("ring")
summed_partial = SummedPartial.adapter("summed_partial", supports=Mesh.declaration["supports"] | {"partial"})

STYLES = [functional_collectives, overlapped, ring, summed_partial, checkpointed_chunks, compiled_inside]
