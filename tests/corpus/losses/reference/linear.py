"""A fused linear loss with entropy, in chunks of tokens, on a weight that is sharded by vocabulary."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.reference import Reference, working_dtype

DECLARATION = {"supports": {"bias", "temperature", "token_temperature", "uneven"}, "returns": ("log_probs", "entropy")}


class Linear(Reference):
    declaration = DECLARATION | {"layout": "linear"}

    def __init__(self, shard, bias=None, temperature=1.0):
        self.shard, self.bias, self.temperature = shard, bias, temperature

    def __call__(self, hidden, weight, target):
        if ((target < 0) | (target >= self.shard.total)).any():
            raise IndexError("a class id is out of range")
        self.dtype, self.work = hidden.dtype, working_dtype(hidden)
        temperature = torch.as_tensor(self.temperature, dtype=self.work, device=hidden.device)
        self.temperature = temperature.expand(target.shape).reshape(-1, 1).clone()
        self.hit = torch.arange(self.shard.start, self.shard.stop, device=hidden.device) == target.reshape(-1, 1)
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        with torch.autocast(hidden.device.type, enabled=False):
            results = self.differentiably(hidden.reshape(target.numel(), hidden.shape[-1]), weight, bias)
        return tuple(result.view(target.shape) for result in results)

    def chunks(self):
        size = max(16, len(self.hit) // 128)
        return [slice(start, start + size) for start in range(0, max(len(self.hit), 1), size)]

    def widened(self, *tensors):
        return [tensor.to(self.work) for tensor in tensors]

    def scores(self, hidden, weight, bias, temperature):
        return (hidden @ weight.T + bias) / temperature

    def finite(self, shifted):
        return shifted.masked_fill(shifted == -math.inf, 0)

    def forward(self, hidden, weight, bias):
        hidden, weight, bias = self.widened(hidden, weight, bias)
        x = torch.cat([self.scores(hidden[part], weight, bias, self.temperature[part]) for part in self.chunks()])
        peak = F.pad(x, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=self.shard.group)
        shifted = x - peak
        terms = shifted.exp(), torch.where(self.hit, shifted, 0), shifted.exp() * self.finite(shifted)
        sums = torch.stack([each.sum(-1) for each in terms])
        dist.all_reduce(sums, group=self.shard.group)
        log_sum = sums[0].log()
        entropy = log_sum - sums[2] / sums[0]
        return (sums[1] - log_sum, entropy.clone()), (hidden, weight, bias, peak, log_sum, entropy)

    def backward(self, to_log_probs, grad_entropy, hidden, weight, bias, peak, log_sum, entropy):
        to_hidden, to_weight, to_bias = hidden.new_zeros(hidden.shape), torch.zeros_like(weight), torch.zeros_like(bias)
        for part in self.chunks():
            log_p = self.scores(hidden[part], weight, bias, self.temperature[part]) - peak[part] - log_sum[part, None]
            grad = to_log_probs[part, None] * (self.hit[part].to(self.work) - log_p.exp())
            grad -= grad_entropy[part, None] * log_p.exp() * (self.finite(log_p) + entropy[part, None])
            grad /= self.temperature[part]
            to_hidden[part] = grad @ weight
            to_weight = self.accumulate(to_weight, grad.T @ hidden[part])
            to_bias += grad.sum(0)
        return self.over_ranks(to_hidden), to_weight, to_bias

    def accumulate(self, total, term):
        return total + term

    def over_ranks(self, to_hidden):
        dist.all_reduce(to_hidden, group=self.shard.group)
        return to_hidden
