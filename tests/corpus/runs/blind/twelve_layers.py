"""Train a tiny transformer language model on synthetic data, alone or with DDP."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

VOCAB, WIDTH, HEADS, LAYERS, SEQ, BATCH, STEPS = 64, 32, 4, 12, 24, 8, 8

FAULTS = {
    "rope_base": 0,
    "norm_bwd_no_projection": 1,
    "mask_off_by_one": 3,
    "detached_keys": 4,
    "norm_eps": 5,
    "wgrad_drops_tail": 6,
    "attn_scale": 8,
    "silu_bwd_approx": 9,
    "quick_gelu_gate": 10,
    "tp_dgrad_averaged": 11,
}


class RMSNormNoProjection(torch.autograd.Function):
    """The backward treats the reciprocal RMS as a constant."""

    @staticmethod
    def forward(ctx, x, eps):
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(rstd)
        return x * rstd

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class LinearDropsTail(torch.autograd.Function):
    """The weight gradient misses the last two positions of each sequence."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        dx = grad @ weight.to(grad.dtype)
        dw = grad[:, :-2].flatten(0, 1).t() @ x[:, :-2].flatten(0, 1).to(grad.dtype)
        return dx.to(x.dtype), dw.to(weight.dtype)


class SiLUApproxBackward(torch.autograd.Function):
    """The derivative lacks the (1 - sigmoid) factor in its second term."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].float()
        return (grad * torch.sigmoid(x) * (1 + x)).to(grad.dtype)


class RMSNorm(nn.Module):
    def __init__(self, eps=1e-6, fused=False):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.eps, self.fused = eps, fused

    def forward(self, x):
        x = x.float()
        if self.fused:
            return RMSNormNoProjection.apply(x, self.eps) * self.weight
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.proj = nn.Linear(WIDTH, WIDTH, bias=False)
        head = WIDTH // HEADS
        self.scale = (WIDTH if fault == "attn_scale" else head) ** -0.5
        base = 500000.0 if fault == "rope_base" else 10000.0
        angles = torch.outer(torch.arange(SEQ).float(), base ** (-torch.arange(0, head, 2) / head))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x):
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1).to(x.dtype)

    def forward(self, x):
        b, t, _ = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k = self.rotate(q), self.rotate(k)
        if self.fault == "detached_keys":
            k = k.detach()
        mask = torch.ones(t, t, dtype=torch.bool).tril(int(self.fault == "mask_off_by_one"))
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=self.scale)
        return self.proj(y.transpose(1, 2).reshape(b, t, WIDTH))


class MLP(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.gate = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        if self.fault == "tp_dgrad_averaged" and x.requires_grad:
            x.register_hook(lambda grad: grad / 2)  # mean, not sum, over two shards
        gate = self.gate(x)
        if self.fault == "quick_gelu_gate":
            gate = gate * torch.sigmoid(1.702 * gate)
        elif self.fault == "silu_bwd_approx":
            gate = SiLUApproxBackward.apply(gate)
        else:
            gate = F.silu(gate)
        h = gate * self.up(x)
        if self.fault == "wgrad_drops_tail":
            return LinearDropsTail.apply(h, self.down.weight)
        return self.down(h)


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.norm1 = RMSNorm(fused=fault == "norm_bwd_no_projection")
        self.attn = Attention(fault)
        self.norm2 = RMSNorm(eps=1e-3 if fault == "norm_eps" else 1e-6)
        self.mlp = MLP(fault)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.blocks = nn.ModuleList(Block(fault if FAULTS.get(fault) == i else None) for i in range(LAYERS))
        self.norm = RMSNorm()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def global_batch(step):
    gen = torch.Generator().manual_seed(1000 + step)
    start = torch.randint(VOCAB, (BATCH, 1), generator=gen)
    return (start + torch.randint(1, 4, (BATCH, SEQ + 1), generator=gen).cumsum(1)) % VOCAB


def compute_loss(model, tokens, dtype):
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=dtype == "bf16"):
        logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--fault", choices=sorted(FAULTS))
    args = parser.parse_args()

    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model(args.fault)
    if world > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)

    for step in range(1, STEPS + 1):
        loss = compute_loss(model, global_batch(step).chunk(world)[rank], args.dtype)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        shown = loss.detach().clone()
        if world > 1:
            dist.all_reduce(shown)
        if rank == 0:
            print(f"step {step} loss {shown.item() / world:.7f} grad_norm {norm.item():.7f}", flush=True)
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
