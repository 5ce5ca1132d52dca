"""A plain fused linear loss with entropy, in chunks of tokens, on a weight that is sharded by vocabulary."""

import math

import torch
import torch.distributed as dist


def chunks(count):
    size = max(16, count // 128)
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def scores(hidden, weight, bias, temperature):
    return (hidden @ weight.T + bias) / temperature


class Head(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, hidden, weight, bias, temperature, target, shard):
        ctx.dtype, work = hidden.dtype, torch.promote_types(hidden.dtype, torch.float32)
        hidden, weight, bias = hidden.to(work), weight.to(work), bias.to(work)
        x = torch.cat([scores(hidden[part], weight, bias, temperature[part]) for part in chunks(len(hidden))])
        peak = torch.nn.functional.pad(x, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=shard.group)
        shifted = x - peak
        hit = torch.arange(shard.start, shard.stop, device=x.device) == target[:, None]
        exp, finite = shifted.exp(), shifted.nan_to_num(neginf=0)
        sums = torch.stack([exp.sum(-1), (finite * hit).sum(-1), (exp * finite).sum(-1)])
        dist.all_reduce(sums, group=shard.group)
        log_sum = sums[0].log()
        entropy = log_sum - sums[2] / sums[0]
        ctx.save_for_backward(hidden, weight, bias, temperature, hit, peak, log_sum, entropy)
        ctx.shard = shard
        return sums[1] - log_sum, entropy.clone()

    @staticmethod
    def backward(ctx, to_log_probs, to_entropy):
        hidden, weight, bias, temperature, hit, peak, log_sum, entropy = ctx.saved_tensors
        to_hidden, to_weight, to_bias = hidden.new_zeros(hidden.shape), torch.zeros_like(weight), torch.zeros_like(bias)
        for part in chunks(len(hidden)):
            log_p = scores(hidden[part], weight, bias, temperature[part]) - peak[part] - log_sum[part, None]
            p = log_p.exp()
            grad = to_log_probs[part, None] * (hit[part].to(p.dtype) - p)
            grad -= to_entropy[part, None] * p * (log_p.nan_to_num(neginf=0) + entropy[part, None])
            grad /= temperature[part]
            to_hidden[part] = grad @ weight
            to_weight += grad.T @ hidden[part]
            to_bias += grad.sum(0)
        dist.all_reduce(to_hidden, group=ctx.shard.group)
        return to_hidden, to_weight, to_bias, None, None, None


def loss(hidden, weight, target, shard, bias=None, temperature=1.0):
    if ((target < 0) | (target >= shard.total)).any():
        raise IndexError("a class id is out of range")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    work = torch.promote_types(hidden.dtype, torch.float32)
    temperature = torch.as_tensor(temperature, dtype=work, device=hidden.device).expand(target.shape).reshape(-1, 1)
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    log_probs, entropy = Head.apply(rows, weight, bias, temperature, target.flatten(), shard)
    return log_probs.view(target.shape), entropy.view(target.shape)
