"""Correct losses with different arithmetic, on which the suite must raise no alarm."""

import math

import torch
import torch.distributed as dist

import conformance
from tests.corpus.losses.distilling import DISTILLING
from tests.corpus.losses.gathered import gathered, gathered_linear, gathered_mesh, gathered_sequence
from tests.corpus.losses.online import online, online_base_2
from tests.corpus.losses.post_training import POST_TRAINING
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.mesh import Mesh
from tests.corpus.losses.reference.sequence import Sequence
from tests.corpus.losses.reference.vocab import Vocab
from tests.corpus.losses.stepping import STEPPING
from tests.corpus.losses.styles import STYLES


@conformance.adapter(
    "vocab",
    supports={"label_smoothing", "ignore_index"},
    reductions={"mean"},
    conventions={"smoothing": "others", "all_ignored": "zero"},
)
def two_collectives(logits, target, shard, label_smoothing=0.0, ignore_index=-100, reduction="mean"):
    """All by autograd, which sees only this rank's term of each sum."""

    def summed(part):
        total = part.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=shard.group)
        return total + (part - part.detach())

    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    kept = target != ignore_index
    top = x.detach().amax(-1).contiguous()
    dist.all_reduce(top, dist.ReduceOp.MAX, group=shard.group)
    x = x - top[..., None]
    hit = torch.arange(shard.start, shard.stop, device=x.device) == target[..., None]
    rest = torch.where(hit, 0, x).sum(-1) if label_smoothing else torch.zeros_like(top)
    parts = [x.exp().sum(-1), torch.where(hit, x, 0).sum(-1), rest, hit.sum(-1).to(x.dtype)]
    total, picked, rest, found = summed(torch.stack(parts))
    loss = total.log() - (1 - label_smoothing) * picked - label_smoothing * rest / max(shard.total - 1, 1)
    return loss.masked_fill(found != 1, math.nan)[kept].sum() / kept.sum().clamp(min=1)


class ReversedSum(Vocab):
    def local_total(self, shifted):
        return super().local_total(shifted.flip(-1))


class NarrowResults(Vocab):
    def reduce(self, losses):
        return super().reduce(losses).to(self.dtype)


class AllInFp64(Vocab):
    def work(self, logits):
        return torch.float64


three_collectives = Vocab.adapter("three_collectives")
reversed_sum = ReversedSum.adapter("reversed_sum")
narrow_results = NarrowResults.adapter("narrow_results")
all_in_fp64 = AllInFp64.adapter("all_in_fp64")
plain_sequence = Sequence.adapter("plain_sequence")
plain_mesh = Mesh.adapter("plain_mesh")
plain_linear = Linear.adapter("plain_linear")

CORRECT = [
    *(gathered, online, online_base_2, two_collectives, three_collectives, reversed_sum, narrow_results, all_in_fp64),
    *(gathered_sequence, plain_sequence, gathered_mesh, plain_mesh, gathered_linear, plain_linear),
    *STYLES,
    *DISTILLING,
    *STEPPING,
    *POST_TRAINING,
]
