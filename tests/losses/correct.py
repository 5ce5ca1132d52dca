"""Correct losses with different arithmetic, on which the suite must raise no alarm."""

import math

import torch
import torch.distributed as dist

import conformance
from tests.losses.editing import edited
from tests.losses.gathered import gathered, gathered_linear, gathered_mesh, gathered_sequence
from tests.losses.online import online, online_base_2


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


SUM = "shifted.exp().sum(-1, keepdim=True)"
three_collectives = edited("three_collectives", "vocab")
reversed_sum = edited("reversed_sum", "vocab", SUM, "shifted.exp().flip(-1).sum(-1, keepdim=True)")
narrow_results = edited(
    "narrow_results",
    "vocab",
    *("        return losses", "        return losses.to(logits.dtype)"),
    *('return total if reduction == "sum" else total / weight[target[kept]].sum()',
      'return (total if reduction == "sum" else total / weight[target[kept]].sum()).to(logits.dtype)'),
)  # fmt: skip
all_in_fp64 = edited("all_in_fp64", "vocab", "torch.promote_types(logits.dtype, torch.float32)", "torch.float64")
plain_sequence = edited("plain_sequence", "sequence")
plain_mesh = edited("plain_mesh", "mesh")
plain_linear = edited("plain_linear", "linear")

CORRECT = [
    *(gathered, online, online_base_2, two_collectives, three_collectives, reversed_sum, narrow_results, all_in_fp64),
    *(gathered_sequence, plain_sequence, gathered_mesh, plain_mesh, gathered_linear, plain_linear),
]
