"""Supervised fine-tuning on padded rows, with a small Trainer class: DDP, accumulation and a linear schedule."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

IGNORE, VOCAB, LENGTH = -100, 61, 24


class CausalLM(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, width)
        self.embed_positions = nn.Embedding(LENGTH, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 64, dropout=0.0, batch_first=True, norm_first=True, bias=False)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCAB, bias=False)

    def forward(self, input_ids):
        hidden = self.embed_tokens(input_ids) + self.embed_positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        return self.lm_head(self.norm(hidden))


def make_labels(rows):
    rng = torch.Generator().manual_seed(5)
    starts = torch.randint(VOCAB, (rows, 1), generator=rng)
    tokens = (starts + torch.randint(1, 4, (rows, LENGTH), generator=rng).cumsum(1)) % VOCAB
    lengths = torch.randint(10, LENGTH + 1, (rows, 1), generator=rng)
    return tokens.masked_fill(torch.arange(LENGTH) >= lengths, IGNORE)


class Trainer:
    def __init__(self, model, labels, args):
        self.args, self.labels, self.model = args, labels, model
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.wrapped = nn.parallel.DistributedDataParallel(model) if self.world > 1 else model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.01)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, total_iters=100)

    def windows(self):
        size = self.args.batch_size * self.args.accum * self.world
        for _ in range(self.args.epochs):
            for rows in self.labels.split(size):
                yield rows[self.rank :: self.world].split(self.args.batch_size)

    def count_items(self, window):
        first = 0 if self.args.bug == "count" else 1
        count = sum((labels[:, first:] != IGNORE).sum() for labels in window)
        if self.world > 1:
            dist.all_reduce(count)
        return count

    def compute_loss(self, labels, items, window_size):
        model = self.model if self.args.bug == "unwrapped" else self.wrapped
        with torch.autocast("cpu", torch.bfloat16, enabled=self.args.dtype == "bf16"):
            logits = model(labels.clamp(min=0))
        losses = F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="none")
        if self.args.average == "token":
            return losses.sum() * self.world / items
        per_row = losses.sum(1) / (labels[:, 1:] != IGNORE).sum(1)
        return per_row.mean() / (self.args.accum if self.args.bug == "tail" else window_size)

    def train(self):
        for step, window in enumerate(self.windows(), 1):
            items, total = self.count_items(window), torch.zeros(())
            for index, labels in enumerate(window, 1):
                hold = self.world > 1 and index < len(window)
                with self.wrapped.no_sync() if hold else contextlib.nullcontext():
                    loss = self.compute_loss(labels, items, len(window))
                    loss.backward()
                total += loss.detach() / self.world
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            for _ in range(self.world if self.args.bug == "scheduler" else 1):
                self.scheduler.step()
            self.optimizer.zero_grad()
            if self.world > 1:
                dist.all_reduce(total)
            if self.rank == 0:
                print({"step": step, "loss": round(total.item(), 6)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--accum", type=int, default=1)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--average", choices=["token", "row"], default="token")
    parser.add_argument("--bug", choices=["count", "tail", "unwrapped", "scheduler"])
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(42)
    Trainer(CausalLM(), make_labels(arguments.rows), arguments).train()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
