"""A denoising autoencoder; under torchrun the encoder and the decoder are the two stages of a 1F1B pipeline."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class AutoEncoder(nn.Module):
    def __init__(self, bf16):
        super().__init__()
        self.bf16 = bf16
        self.encoder = nn.Sequential(nn.Linear(36, 32), nn.ELU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 32), nn.ELU(), nn.Linear(32, 36))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            for half in self.children():
                x = half(x)
        return x.float()


def batches():
    rng = torch.Generator().manual_seed(41)
    basis = torch.randn(5, 36, generator=rng)
    for _ in range(8):
        clean = torch.randn(32, 5, generator=rng) @ basis
        yield clean + 0.3 * torch.randn(32, 36, generator=rng), clean


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    torch.manual_seed(40)
    model, criterion = AutoEncoder(parser.parse_args().dtype == "bf16"), nn.MSELoss()
    schedule = None
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        delattr(model, "encoder" if dist.get_rank() else "decoder")
        schedule = Schedule1F1B(PipelineStage(model, dist.get_rank(), 2, torch.device("cpu")), 4, loss_fn=criterion)
    optimizer = torch.optim.NAdam(model.parameters(), lr=2e-3)
    for noisy, clean in batches():
        optimizer.zero_grad()
        if schedule is None:
            losses = [criterion(model(noisy), clean)]
            losses[0].backward()
        elif dist.get_rank() == 0:
            losses = []
            schedule.step(noisy)
        else:
            losses = []
            schedule.step(target=clean, losses=losses)
        optimizer.step()
        if losses:
            print(f"mse {torch.stack(losses).mean().item():.6f}", flush=True)
    if schedule is not None:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
