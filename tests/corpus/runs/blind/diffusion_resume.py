"""A toy diffusion model with dropout, batch norm and an EMA copy. It resumes by itself from the run's folder."""

import argparse
import os
import pathlib

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def noised(count):
    angle, level, noise = 6.283 * torch.rand(count, 1), torch.rand(count, 1), torch.randn(count, 2)
    points = torch.cat([angle.cos(), angle.sin()], 1)
    return torch.cat([(1 - level).sqrt() * points + level.sqrt() * noise, level], 1), noise


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--stop-after", type=int, default=5)
    args = parser.parse_args()
    path = pathlib.Path(os.environ["XENT_RUN_DIR"], "state.pt")
    torch.manual_seed(60)
    net = nn.Sequential(nn.Linear(3, 48, bias=False), nn.BatchNorm1d(48), nn.SiLU(), nn.Dropout(0.1), nn.Linear(48, 2))
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True).eval()
    optimizer = torch.optim.AdamW(net.parameters(), lr=5e-3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    parts = {"net": net, "ema": ema, "optimizer": optimizer, "cosine": cosine}
    if path.exists():
        state = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"])
    while cosine.last_epoch < args.stop_after:
        inputs, noise = noised(64)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
            loss = nn.functional.mse_loss(net(inputs), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        cosine.step()
        ema.update_parameters(net)
        with torch.no_grad():
            inputs, noise = noised(64)
            print(f"ema_loss {nn.functional.mse_loss(ema(inputs), noise).item():.6f}")
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()}, path)


if __name__ == "__main__":
    main()
