"""A Llama-style decoder with QK norm, tensor parallel through DTensor, trained by AdamW or Muon with AdamW."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

DIM, HEAD, VOCAB = 32, 8, 96


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.ffn_norm = nn.RMSNorm(DIM, 1e-5), nn.RMSNorm(DIM, 1e-5)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD, 1e-5), nn.RMSNorm(HEAD, 1e-5)
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))
        self.w1, self.w3 = (nn.Linear(DIM, 2 * DIM, bias=False) for _ in range(2))
        self.w2 = nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, x):
        h = self.attn_norm(x)
        q, k, v = (w(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = self.q_norm(q.float()).type_as(v), self.k_norm(k.float()).type_as(v)
        x = x + self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        h = self.ffn_norm(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCAB, DIM)
        self.layers = nn.Sequential(Layer(), Layer())
        self.norm = nn.RMSNorm(DIM, 1e-5)
        self.output = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens):
        return self.output(self.norm(self.layers(self.tok_embeddings(tokens))))


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def orthogonalize(matrix):
    tall = matrix.size(0) > matrix.size(1)
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr, gather):
        super().__init__(params, {"lr": lr, "momentum": 0.95})
        self.gather = gather

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(group["momentum"]).add_(p.grad)
                if isinstance(p, DTensor) and self.gather:
                    update = distribute_tensor(orthogonalize(velocity.full_tensor()), p.device_mesh, p.placements)
                else:
                    update = orthogonalize(local(velocity))
                local(p).sub_(local(update), alpha=group["lr"])


@torch.no_grad()
def clip_gradients(params, limit, sum_replicated):
    sharded, replicated = torch.zeros(()), torch.zeros(())
    for p in params:
        bucket = sharded if isinstance(p, DTensor) or sum_replicated else replicated
        bucket.add_(local(p.grad).square().sum())
    if dist.is_initialized():
        dist.all_reduce(sharded)
    norm = (sharded + replicated).sqrt().item()
    for p in params:
        local(p.grad).mul_(min(1.0, limit / (norm + 1e-6)))
    return norm


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--muon", action="store_true")
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--bug", choices=["qk-norm", "norm-count", "shard-update"])
    args = parser.parse_args()
    torch.manual_seed(1)
    model = Llama()
    tp = int(os.environ.get("WORLD_SIZE", 1))
    if tp > 1:
        mesh = init_device_mesh("cpu", (tp,))
        for layer in model.layers:
            plan = {name: ColwiseParallel() for name in ("wq", "wk", "wv", "w1", "w3")}
            parallelize_module(layer, mesh, plan | {"wo": RowwiseParallel(), "w2": RowwiseParallel()})
    named = dict(model.named_parameters())
    hidden = {n for n, p in named.items() if args.muon and n.startswith("layers") and p.ndim == 2}
    optimizers = [torch.optim.AdamW([p for n, p in named.items() if n not in hidden], lr=1e-3, foreach=False)]
    if hidden:
        optimizers.append(Muon([named[n] for n in sorted(hidden)], lr=0.02, gather=args.bug != "shard-update"))
    data = torch.Generator().manual_seed(2)
    for step in range(1, 9):
        tokens = (torch.rand(8, 17, generator=data) ** 2 * VOCAB).long()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
            logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        if tp > 1 and args.bug != "qk-norm":
            for layer in model.layers:
                dist.all_reduce(layer.q_norm.weight.grad)
                dist.all_reduce(layer.k_norm.weight.grad)
        norm = clip_gradients(list(named.values()), args.clip, args.bug == "norm-count")
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step: {step}  loss: {loss.item():.6f}  grad_norm: {norm:.6f}")
    if tp > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
