"""A correct loss shaped as a GPU kernel: an online softmax in blocks, one all-gather, and a rounded log-sum."""

import math

import torch
import torch.distributed as dist

import conformance

LOG2_E = 1 / math.log(2)


def noise(source):
    """Between -1 and 1, and a function of ``source``'s bits, as a hardware approximation's error is."""
    if source.dtype != torch.float32:
        return 0
    return ((source.contiguous().view(torch.int32).long() * 2654435761 >> 13) % 5 - 2) / 2


def gpu_exp(x):
    power = x * LOG2_E
    result = power.exp2() * (1 + noise(power) * (power != 0) * 2.0**-22)  # 2 ulp, but exact at 0
    return result * (result >= torch.finfo(x.dtype).tiny)  # GPUs flush subnormals here


def gpu_log(x):
    """As CUDA's ``__logf``: off by up to 2^-21.41 between 0.5 and 2, and by 3 ulp elsewhere."""
    exact = x.log()
    return exact + noise(x) * torch.where((x >= 0.5) & (x <= 2), 2**-21.41, 3 * 2.0**-23 * exact.abs())


class Online(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, shard, exp, log):
        x = logits.to(torch.promote_types(logits.dtype, torch.float32))
        peak, total = x.new_full(target.shape, torch.finfo(x.dtype).min), x.new_zeros(target.shape)
        for block in x.split(max(4, x.shape[-1] // 8), -1):
            raised = torch.maximum(peak, block.amax(-1))
            total = total * exp(peak - raised) + exp(block - raised[..., None]).sum(-1)
            peak = raised
        column = target.long() - shard.start
        owned = (column >= 0) & (column < x.shape[-1])
        column = column.clamp(0, x.shape[-1] - 1)[..., None]
        mine = torch.stack([peak, total, torch.where(owned, x.gather(-1, column)[..., 0], 0), owned.to(x.dtype)])
        everyone = [torch.empty_like(mine) for _ in range(shard.world_size)]
        dist.all_gather(everyone, mine, group=shard.group)
        peaks, totals, picks, owners = torch.stack(everyone, 1)
        lse = peaks.amax(0) + log((totals * exp(peaks - peaks.amax(0))).sum(0))
        ctx.save_for_backward(x, lse, column, owned)
        ctx.exp = exp
        return torch.where(owners.sum(0) == 1, lse - picks.sum(0), math.nan)

    @staticmethod
    def backward(ctx, upstream):
        x, lse, column, owned = ctx.saved_tensors
        grad = ctx.exp(x - lse[..., None]).scatter_add(-1, column, -owned[..., None].to(x.dtype))
        return grad * upstream[..., None], None, None, None, None


@conformance.adapter("vocab")
def online(logits, target, shard):
    return Online.apply(logits, target, shard, torch.exp, torch.log)


@conformance.adapter("vocab")
def online_base_2(logits, target, shard):
    return Online.apply(logits, target, shard, gpu_exp, gpu_log)
