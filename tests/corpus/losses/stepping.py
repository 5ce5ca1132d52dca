"""Correct losses in the batch layout, in three styles."""

import itertools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

import conformance
from tests.corpus.losses.reference import working_dtype
from tests.corpus.losses.reference.batch import (
    DECLARATION,
    Batch,
    DistilledBatch,
    FusedBatch,
    FusedDistilledBatch,
    FusedTopKBatch,
)


class _Assembled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, region, shape, group):
        ctx.region, whole = region, part.new_zeros(shape)
        whole[region] = part
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx, upstream):
        return upstream[ctx.region], None, None, None


@conformance.adapter(
    **DECLARATION | {"supports": DECLARATION["supports"] | {"label_smoothing"}},
    conventions={"shift": "here", "order": "zigzag", "result": "whole"},
)
def gathered_batch(logits, target, shard, reduction="none", cu_seqlens=None, num_tokens=None, **options):
    """All of the batch on every rank, and then as on one device. It returns S - 1 values for each row."""
    (dp, sp, tp), count = shard.mesh.shape, len(logits)
    rows = slice(shard.mesh.get_local_rank("dp") * count, (shard.mesh.get_local_rank("dp") + 1) * count)
    shape, region = (
        (count * dp, len(shard.steps) * sp, shard.total),
        (rows, shard.steps, slice(shard.start, shard.stop)),
    )
    whole = _Assembled.apply(logits, region, shape, shard.group)[:, :-1].to(working_dtype(logits))
    labels = _Assembled.apply(target.long(), region[:2], shape[:2], shard.group)[:, 1:] // tp
    if cu_seqlens is not None:
        labels = labels.index_fill(1, cu_seqlens[1:-1].long() - 1, options.get("ignore_index", -100))
    how = reduction if num_tokens is None else "sum"
    loss = F.cross_entropy(whole.flatten(0, 1), labels.flatten(), reduction=how, **options)
    return loss.view(labels.shape)[rows] if reduction == "none" else loss / (1 if num_tokens is None else num_tokens)


@conformance.adapter(
    **DECLARATION | {"mesh_dims": {"dp", "sp"}, "supports": {"ignore_index", "packed", "num_tokens"}},
    conventions={"shift": "here", "combine": "mean", "all_ignored": "zero"},
)
def neighbours(logits, target, shard, reduction="none", ignore_index=-100, cu_seqlens=None, num_tokens=None):
    """Each rank sends its first labels to the one before it, and is right once DDP has averaged."""
    group = shard.mesh.get_group("sp")
    rank, peers = dist.get_rank(group), dist.get_process_group_ranks(group)
    following = torch.full_like(target[:, :1], ignore_index, memory_format=torch.contiguous_format)
    works = [dist.isend(target[:, :1].contiguous(), peers[rank - 1], group)] if rank else []
    works += [dist.irecv(following, peers[rank + 1], group)] if rank + 1 < len(peers) else []
    for work in works:
        work.wait()
    labels = torch.cat([target[:, 1:], following], 1).long()
    if cu_seqlens is not None:
        labels = labels.masked_fill(torch.isin(shard.steps + 1, cu_seqlens), ignore_index)
    kept, ids = labels != ignore_index, labels.clamp(0, shard.total - 1)
    losses = -logits.to(working_dtype(logits)).log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1)
    losses = torch.where(kept, losses.masked_fill(ids != labels, math.nan), 0)
    if reduction == "none":
        return losses
    if reduction == "mean" and num_tokens is None:
        dist.all_reduce(num_tokens := kept.sum(), group=shard.group)
    return losses.sum() * shard.world_size / (num_tokens.clamp(min=1) if reduction == "mean" else 1)


EVERY_CONVENTION = [
    Batch.adapter(
        "-".join(["batch", *values]), dict(zip(("shift", "order", "target", "result", "combine"), values, strict=True))
    )
    for values in itertools.product(
        ("done", "here"), ("contiguous", "zigzag"), ("local", "whole"), ("local", "whole"), ("same", "sum", "mean")
    )
]
plain_batch = Batch.adapter("plain_batch", {"target": "whole", "combine": "sum"})
shifted_before = Batch.adapter("shifted_before", {"shift": "done", "order": "zigzag"})
fused_batch = FusedBatch.adapter("fused_batch")
fused_batch_for_ddp = FusedBatch.adapter(
    "fused_batch_for_ddp", {"combine": "mean", "hidden_grad": "partial", "order": "zigzag"}
)
distilled_batch = DistilledBatch.adapter("distilled_batch", {"class_sum": "partial", "combine": "sum"})
fused_distilled_batch = FusedDistilledBatch.adapter("fused_distilled_batch", {"divergence": "jsd", "result": "whole"})
fused_top_k_batch = FusedTopKBatch.adapter("fused_top_k_batch", {"top_k": "renormalised"})
CROSSINGS = [fused_batch, fused_batch_for_ddp, distilled_batch, fused_distilled_batch, fused_top_k_batch]
STEPPING = [gathered_batch, neighbours, plain_batch, shifted_before, *CROSSINGS]
