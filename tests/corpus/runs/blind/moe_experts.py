"""A softly routed mixture of experts. With several ranks, the experts and the batch are both split among them."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


class MoE(nn.Module):
    def __init__(self, dim, experts, mesh):
        super().__init__()
        self.mesh = mesh
        self.router = nn.Linear(dim, experts, bias=False)
        for name, shape in (("w_in", (experts, dim, 2 * dim)), ("w_out", (experts, 2 * dim, dim))):
            weight = torch.randn(shape) / shape[1] ** 0.5
            self.register_parameter(name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]) if mesh else weight))

    def dispatch(self, tensor):
        return DTensor.from_local(tensor, self.mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])

    def forward(self, x):
        tokens, gates, w_in, w_out = x, self.router(x).float().softmax(-1), self.w_in, self.w_out
        if self.mesh:
            tokens = self.dispatch(x)
            gates = self.dispatch(gates).chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()]
            w_in, w_out = w_in.to_local(), w_out.to_local()
        mixed = (F.gelu(tokens @ w_in) @ w_out * gates.T[..., None]).sum(0)
        if self.mesh:
            summed = DTensor.from_local(mixed, self.mesh, [Partial()], grad_placements=[Replicate()])
            mixed = summed.redistribute(placements=[Shard(0)]).to_local()
        return x + mixed


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--bug", choices=["expert-scale"])
    args = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    mesh = init_device_mesh("cpu", (world,)) if world > 1 else None
    torch.manual_seed(17)
    model = nn.Sequential(nn.Embedding(48, 16), MoE(16, 4, mesh), nn.LayerNorm(16), nn.Linear(16, 48))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for iteration, batch in enumerate(torch.randint(48, (6, 64), generator=torch.Generator().manual_seed(18))):
        tokens = batch.chunk(world)[rank]
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
            loss = F.cross_entropy(model(tokens), (7 * tokens + 1) % 48)
        loss.backward()
        for p in model.parameters() if mesh else ():
            if not isinstance(p, DTensor):
                dist.all_reduce(p.grad.div_(world))
            elif args.bug != "expert-scale":
                p.grad.div_(world)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f" iteration {iteration:3d} | lm loss: {loss.item():.6E} |")
    if mesh:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
