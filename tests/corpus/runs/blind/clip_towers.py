"""Two-tower contrastive training; under DDP the negatives come from a differentiable all-gather."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        parts = [torch.empty_like(features) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, features.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(32, 16))
        self.text = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(40, 16))
        self.logit_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, images, captions):
        seen, read = self.visual(images).float(), self.text(captions).float()
        return F.normalize(seen), F.normalize(read), self.logit_scale.exp()


parser = argparse.ArgumentParser()
parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
args = parser.parse_args()
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(rank)
model = Towers()
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
gather = GatherWithGrad.apply if world > 1 else nn.Identity()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.2)
rng = torch.Generator().manual_seed(9)
for step in range(8):
    images = torch.randn(16, 3, 8, 8, generator=rng).chunk(world)[rank]
    captions = torch.randint(50, (16, 5), generator=rng).chunk(world)[rank]
    with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
        seen, read, scale = model(images, captions)
    labels = torch.arange(16).chunk(world)[rank]
    loss = sum(F.cross_entropy(scale * a @ gather(b).T, labels) for a, b in ((seen, read), (read, seen))) / 2
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
