"""Click prediction from a shuffled stream of records, with a held-out prefix, DDP and mid-epoch resume."""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BATCH, HELD_OUT, RECORDS = 32, 16, 80
BATCHES_PER_EPOCH = (RECORDS - HELD_OUT) // BATCH


class Records(torch.utils.data.IterableDataset):
    def __init__(self, rank, world):
        rng = torch.Generator().manual_seed(21)
        self.fields = torch.randint(30, (RECORDS, 3), generator=rng)
        self.dense = torch.randn(RECORDS, 6, generator=rng)
        self.clicked = (self.dense[:, 0] + self.fields[:, 0] % 2 > 0.5).float()
        self.rank, self.world, self.epoch, self.offset = rank, world, 0, 0

    def skip(self, count, keep_split):
        self.offset = count
        if not keep_split:
            self.rank, self.world = 0, 1
        return self

    def __iter__(self):
        order = torch.randperm(RECORDS - self.offset, generator=torch.Generator().manual_seed(100 + self.epoch))
        for index in (order + self.offset)[self.rank :: self.world]:
            yield self.fields[index], self.dense[index], self.clicked[index]


class ClickNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 8)
        self.tower = nn.Sequential(nn.Linear(30, 48), nn.ReLU(), nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, fields, dense):
        return self.tower(torch.cat([self.table(fields).flatten(1), dense], 1)).squeeze(1)


def save(path, net, optimizer, step, moment_dtype):
    state = optimizer.state_dict()
    state["state"] = {
        index: {key: value.to(moment_dtype) if value.ndim else value for key, value in entry.items()}
        for index, entry in state["state"].items()
    }
    torch.save({"net": net.state_dict(), "optimizer": state, "step": step}, path)


def run(opts):
    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    path = os.path.join(os.getenv("XENT_RUN_DIR", "."), "last.pt")
    torch.manual_seed(13)
    net = model = ClickNet()
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    step = 0
    if opts.resume:
        saved = torch.load(path)
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    if world > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    records = Records(rank, world).skip(HELD_OUT, keep_split=opts.bug != "skip")
    while step < opts.max_steps:
        records.epoch, done = divmod(step, BATCHES_PER_EPOCH)
        if done and opts.bug == "epoch-seed":
            records = Records(rank, world).skip(HELD_OUT, keep_split=True)
        loader = torch.utils.data.DataLoader(records, BATCH // world)
        end = min(BATCHES_PER_EPOCH, done + opts.max_steps - step)
        for fields, dense, clicked in itertools.islice(loader, done, end):
            with torch.autocast("cpu", torch.bfloat16, enabled=opts.dtype == "bf16"):
                loss = F.binary_cross_entropy_with_logits(model(fields, dense), clicked)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0:
                print(f"step={step} logloss={loss.item():.5f}")
    if opts.save and rank == 0:
        save(path, net, optimizer, step, torch.bfloat16 if opts.bug == "state-cast" else torch.float32)
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    cli = argparse.ArgumentParser()
    cli.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    cli.add_argument("--max-steps", type=int, default=8)
    cli.add_argument("--save", action="store_true")
    cli.add_argument("--resume", action="store_true")
    cli.add_argument("--bug", choices=["skip", "epoch-seed", "state-cast"])
    run(cli.parse_args())
