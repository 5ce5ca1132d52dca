"""Correct losses that gather the logits and call ``F.cross_entropy`` in the input's own dtype."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate

import conformance

OPTIONS = {"ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"}
DECLARATION = {"supports": OPTIONS | {"token_temperature", "uneven", "padded"}, "reductions": {"none", "mean", "sum"}}


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, shard, axis):
        ctx.range = (axis, shard.start, shard.stop - shard.start)
        shape = list(part.shape)
        shape[axis] = shard.total
        whole = part.new_zeros(shape)
        whole.narrow(*ctx.range).copy_(part)
        dist.all_reduce(whole, group=shard.group)
        return whole

    @staticmethod
    def backward(ctx, upstream):
        return upstream.narrow(*ctx.range), None, None


def whole_loss(logits, target, reduction="none", class_weight=None, temperature=None, softcap=None, z_loss=0.0,
               vocab_size=None, **options):  # fmt: skip
    if temperature is not None:
        logits = logits / (temperature[..., None] if torch.is_tensor(temperature) else temperature)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    rows, ids = logits.reshape(target.numel(), logits.shape[-1])[:, :vocab_size], target.reshape(-1).long()
    loss = F.cross_entropy(rows, ids, class_weight, reduction=reduction, **options)
    if z_loss:
        kept = ids != options.get("ignore_index", -100)
        z = torch.where(kept, z_loss * rows.logsumexp(1) ** 2, 0)
        count = kept.sum() if class_weight is None else class_weight[ids[kept]].double().sum()
        loss = loss + (z if reduction == "none" else z.sum() / (count.item() if reduction == "mean" else 1))
    return loss.view(target.shape) if reduction == "none" else loss


@conformance.adapter("vocab", **DECLARATION)
def gathered(logits, target, shard, **options):
    return whole_loss(Gather.apply(logits, shard, -1), target, **options)


@conformance.adapter("sequence", **DECLARATION | {"supports": OPTIONS | {"uneven", "padded"}})
def gathered_sequence(logits, target, shard, **options):
    return whole_loss(Gather.apply(logits, shard, 0), Gather.apply(target, shard, 0), **options)


@conformance.adapter("mesh", mesh_dims={"dp", "sp", "tp"}, **DECLARATION | {"supports": OPTIONS | {"uneven", "dim"}})
def gathered_mesh(logits, target, shard, dim=-1, **options):
    loss = whole_loss(logits.full_tensor().movedim(dim, -1), target.full_tensor(), **options)
    return DTensor.from_local(loss, shard.mesh, [Replicate()] * shard.mesh.ndim)


@conformance.adapter(
    "linear", conventions={"hidden_grad": "partial"}, **DECLARATION | {"supports": OPTIONS | {"uneven", "bias"}}
)
def gathered_linear(hidden, weight, target, shard, bias=None, **options):
    return whole_loss(Gather.apply(F.linear(hidden, weight, bias), shard, -1), target, **options)
