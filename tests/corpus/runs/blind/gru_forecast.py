"""Forecasting with a GRU and missing targets; micro-batches may be of unequal size."""

import argparse

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 20, num_layers=2, batch_first=True)
        self.readout = nn.Linear(20, 1)

    def forward(self, series):
        return self.readout(self.rnn(series)[0])


ap = argparse.ArgumentParser()
ap.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
ap.add_argument("--micro-batch", type=int, default=20)
cfg = ap.parse_args()
torch.manual_seed(50)
net = Forecaster()
opt = torch.optim.Adam(net.parameters(), lr=1e-2, amsgrad=True)
cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=10)
rng = torch.Generator().manual_seed(51)

for update in range(10):
    phase, speed = torch.rand(2, 20, 1, 1, generator=rng)
    waves = torch.sin(6.28 * phase + speed * torch.arange(13.0)[:, None])
    observed = torch.rand(20, 12, 1, generator=rng) < 0.7
    running = 0.0
    for wave, mask in zip(waves.split(cfg.micro_batch), observed.split(cfg.micro_batch)):
        with torch.autocast("cpu", torch.bfloat16, enabled=cfg.dtype == "bf16"):
            guess = net(wave[:, :-1])
        error = nn.functional.huber_loss(guess.float()[mask], wave[:, 1:][mask], reduction="sum")
        error.backward()
        running += error.item()
    for weight in net.parameters():
        weight.grad /= observed.sum()
    nn.utils.clip_grad_value_(net.parameters(), 0.05)
    opt.step()
    cycle.step()
    net.zero_grad()
    print(f"update {update} huber={running / observed.sum().item():.6f}")
