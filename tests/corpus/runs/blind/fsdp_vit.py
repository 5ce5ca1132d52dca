"""A small vision transformer with label smoothing: one process, or FSDP2 with two accumulated micro-batches."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, 24, 4, 4)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(9, 24))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(24, 3, 48, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 7))

    def forward(self, images):
        return self.head(self.blocks(self.patch_embed(images).flatten(2).mT + self.pos_embed).mean(1))


def main(dtype):
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(23)
    model, micro = ViT(), 2 if world > 1 else 1
    if world > 1:
        mesh = init_device_mesh("cpu", (world,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if dtype == "bf16" else None, torch.float32)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 3))
    criterion, rng = nn.CrossEntropyLoss(label_smoothing=0.1), torch.Generator().manual_seed(24)
    for _ in range(8):
        images, labels = torch.randn(16, 3, 12, 12, generator=rng), torch.randint(7, (16,), generator=rng)
        for index, rows in enumerate(torch.arange(rank, 16, world).chunk(micro), 1):
            if world > 1:
                model.set_requires_gradient_sync(index == micro)
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16" and world == 1):
                logits = model(images[rows])
            (criterion(logits.float(), labels[rows]) / micro).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warmup.step()
        optimizer.zero_grad()
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    main(parser.parse_args().dtype)
