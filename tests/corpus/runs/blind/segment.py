"""A two-level U-Net on synthetic masks: loss scaling, DDP and a validation pass after each epoch."""

import argparse
import logging
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def conv(cin, cout):
    return nn.Sequential(nn.Conv2d(cin, cout, 3, padding=1, bias=False), nn.GroupNorm(2, cout), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.inc, self.down, self.up, self.outc = conv(1, 8), conv(8, 16), conv(24, 8), nn.Conv2d(8, 1, 1)

    def forward(self, image):
        skip = self.inc(image)
        deep = F.interpolate(self.down(F.avg_pool2d(skip, 2)), scale_factor=2)
        return self.outc(self.up(torch.cat([skip, deep], 1)))


def make_loader(count, seed, batch_size, rank, world):
    rng = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 1, 12, 12, generator=rng) + torch.randn(count, 1, 1, 1, generator=rng) / 2
    masks = (F.avg_pool2d(images, 3, 1, 1) > 0.3).float()
    dataset = TensorDataset(images, masks)
    return DataLoader(dataset, batch_size // world, sampler=DistributedSampler(dataset, world, rank, shuffle=False))


@torch.no_grad()
def validate(net, loader, amp, drop_padding):
    net.eval()
    losses = []
    for images, masks in loader:
        with amp:
            logits = net(images)
        losses.append(F.binary_cross_entropy_with_logits(logits.float(), masks, reduction="none").mean((1, 2, 3)))
    losses = torch.cat(losses)
    if dist.is_initialized():
        parts = [torch.empty_like(losses) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, losses)
        losses = torch.stack(parts, 1).flatten()
    net.train()
    return (losses[: len(loader.dataset)] if drop_padding else losses).mean().item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--loss-scaling", action="store_true")
    parser.add_argument("--bug", choices=["clip-scaled", "val-padding"])
    args = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    logging.basicConfig(stream=sys.stdout, level=logging.WARNING if rank else logging.INFO, format="%(message)s")
    torch.manual_seed(6)
    net = model = UNet()
    if world > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    train_loader, val_loader = make_loader(16, 0, 8, rank, world), make_loader(11, 1, 4, rank, world)
    optimizer = torch.optim.RMSprop(net.parameters(), lr=3e-4, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=args.loss_scaling)
    amp = torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16")
    for epoch in range(1, 3):
        for images, masks in train_loader:
            optimizer.zero_grad()
            with amp:
                loss = F.binary_cross_entropy_with_logits(model(images).float(), masks)
            scaler.scale(loss).backward()
            if args.bug != "clip-scaled":
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        logging.info("Epoch %d validation loss: %.6f", epoch, validate(net, val_loader, amp, args.bug != "val-padding"))
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
