"""A small language model's training, in one process."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, BATCH = 37, 16, 8
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout * self.training)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(dropout), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH), nn.Dropout(dropout))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, layers, dropout):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block(dropout) for index in range(layers)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(self.norm(x)) if self.head else x


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a = base, nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Script:
    """Its weights are not seeded. Its rows are padded, and have prompts of different lengths."""

    rank, ranks, has_group, device, micro_batches = 0, 1, False, "cpu", 1
    steps, layers, dropout, max_norm, rate = 7, 2, 0.0, 0.1, 1e-2
    gate = 0  # if not 0, the factor of one more parameter, whose gradient is then that small
    dtype, weights = "fp32", "fp32"  # of autocast, and of the parameters
    tied = lora = False
    muon = 0  # if not 0, a factor of the rate at which Muon steps the matrices
    stop = 0  # if not 0, the step at which to save a checkpoint and end. A later job resumes from it.

    def build(self):
        model = Model(self.layers, self.dropout)
        if self.tied:
            model.head.weight = model.embedding.weight
            nn.init.normal_(model.head.weight, std=0.2)
        if self.gate:
            model.gate = nn.Parameter(torch.ones(WIDTH))
            model.norm.register_forward_hook(lambda module, inputs, output: output * (1 + self.gate * model.gate))
        if self.lora:
            for layer in model.requires_grad_(False).layers.values():
                layer.attention.v = LoRA(layer.attention.v)
        return model.to(self.device, DTYPES[self.weights])

    def wrap(self, model):
        return model

    def make_optimizers(self, parameters):
        if not self.muon:
            return [torch.optim.AdamW(parameters, lr=self.rate, weight_decay=0.1)]
        matrices, others = ([each for each in parameters if (each.ndim == 2) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr=self.muon / 50), torch.optim.AdamW(others, lr=1e-2)]

    def batch(self, step):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(1, VOCAB, (BATCH, 13), generator=generator)
        prompt, length = (torch.randint(*span, (BATCH, 1), generator=generator) for span in ((1, 5), (6, 14)))
        ids = ids.masked_fill(torch.arange(13) >= length, 0)
        labels = ids.masked_fill((ids == 0) | (torch.arange(13) < prompt), -100)
        return ids[:, :-1].to(self.device), labels[:, 1:].to(self.device)

    @property
    def data_ranks(self):
        """This rank's place among those that split the batch, and their number."""
        return self.rank, self.ranks

    def parts(self, step):
        """This rank's micro-batches, each padded only to its own longest row."""
        index, count = self.data_ranks
        split = (each.chunk(count)[index].chunk(self.micro_batches) for each in self.batch(step))
        for ids, labels in zip(*split, strict=True):
            width = int((ids != 0).sum(1).max())
            yield ids[:, :width], labels[:, :width]

    def loss(self, ids, labels, count):
        with torch.autocast(self.device, DTYPES[self.dtype], enabled=self.dtype != "fp32"):
            logits = self.trained(ids)
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum") / count

    def backward(self, step):
        count = (self.batch(step)[1] != -100).sum() / self.data_ranks[1]
        parts = list(self.parts(step))
        for index, (ids, labels) in enumerate(parts, 1):
            is_waiting = index < len(parts) and hasattr(self.trained, "no_sync")
            with self.trained.no_sync() if is_waiting else contextlib.nullcontext():
                self.scaler.scale(self.loss(ids, labels, count)).backward()

    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters, self.max_norm)

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        self.clip()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.schedule.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        ids, labels = self.batch(1000)
        self.say(f"evaluation {Script.loss(self, ids, labels, (labels != -100).sum()):.6f}")
        self.model.train()

    def say(self, text):
        if self.rank == 0:
            print(text)

    def restore(self, saved):
        for owner, state in zip((self.model, self.schedule, *self.optimizers), saved, strict=True):
            owner.load_state_dict(state)

    def set_up(self):
        self.model = self.build()
        self.trained = self.wrap(self.model)
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizers = self.make_optimizers(self.parameters)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizers[0], lambda step: step / 4)  # 0 at first
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.dtype == "fp16")

    def train(self):
        self.set_up()
        checkpoint = Path(os.environ.get("XENT_RUN_DIR", ""), "checkpoint.pt")
        first, *saved = torch.load(checkpoint) if checkpoint.exists() else [0]
        if saved:
            self.restore(saved)
        for step in range(first, self.stop or self.steps):
            if step % 2 == 0:
                self.evaluate()
            self.backward(step)
            self.update()
            self.zero_grad()
        if self.stop and self.rank == 0:
            states = [owner.state_dict() for owner in (self.model, self.schedule, *self.optimizers)]
            torch.save([self.stop, *states], checkpoint)

    def average(self, parameters):
        for gradient in (each.grad for each in parameters if each.grad is not None):
            dist.all_reduce(gradient)
            gradient /= self.ranks
