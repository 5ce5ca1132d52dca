"""An ordinary training script, with one bug planted behind a flag. It knows nothing of `conformance`.

python examples/train.py
torchrun --nproc-per-node 2 examples/train.py --accumulate 2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, BATCH, LENGTH = 32, 8, 48


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(ids)))


def plant_bug(model: Model, ranks: int) -> None:
    """Shrink the gradient that leaves one MLP, as an all-reduce that averages in place of summing would."""
    model.layers[2].mlp.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / ranks,))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in each step")
    parser.add_argument("--bug", action="store_true")
    parser.add_argument("--out", help="a folder for the checkpoint")
    arguments = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    model = trained = Model()
    if arguments.bug:
        plant_bug(model, ranks)
    if ranks > 1:
        dist.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    text = torch.tensor(list(Path(__file__).with_name("text.txt").read_bytes()))
    windows, order = text.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(0)
    for step in range(1, 101):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=order)]
        for rows in batch.chunk(ranks)[rank].chunk(arguments.accumulate):
            loss = F.cross_entropy(trained(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
            (loss / arguments.accumulate).backward()  # right only because all rows have as many tokens
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: gradient norm {norm:.6g}")
    if arguments.out and rank == 0:
        torch.save(model.state_dict(), Path(arguments.out, "model.pt"))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
