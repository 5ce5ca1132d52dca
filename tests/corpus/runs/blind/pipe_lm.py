"""A gated convolutional language model, whole or in two GPipe stages, optionally with a tied output layer."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--tie", action="store_true")
parser.add_argument("--bug", choices=["rescale", "stage-norm", "tie-sync"])
args = parser.parse_args()
VOCAB, WIDTH, MICROBATCHES = 50, 24, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.LayerNorm(WIDTH)
        self.conv = nn.Conv1d(WIDTH, 2 * WIDTH, 3)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gated = F.glu(self.conv(F.pad(self.ln(x).transpose(1, 2), (2, 0))), dim=1)
        return x + self.proj(gated.transpose(1, 2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = True
        self.wte = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.wte.weight, std=0.1)
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(4)})
        self.ln_f = nn.LayerNorm(WIDTH)
        self.head = None if args.tie else nn.Linear(WIDTH, VOCAB, bias=False)

    def keep_stage(self, index):
        self.first = index == 0
        for name in ("2", "3") if self.first else ("0", "1"):
            del self.blocks[name]
        if self.first:
            self.ln_f = self.head = None
        elif not args.tie:
            self.wte = None

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
            x = self.wte(x) if self.first else x
            for block in self.blocks.values():
                x = block(x)
            if self.ln_f is not None:
                x = F.linear(self.ln_f(x), self.wte.weight if args.tie else self.head.weight)
        return x.float().contiguous()


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) / args.accum


torch.manual_seed(3)
model = Model()
pipelined, rank = "RANK" in os.environ, int(os.environ.get("RANK", 0))
if pipelined:
    dist.init_process_group("gloo")
    model.keep_stage(rank)
    scale_grads = args.bug == "rescale"
    divisor = 1 if scale_grads else MICROBATCHES
    schedule = ScheduleGPipe(
        PipelineStage(model, rank, 2, torch.device("cpu")),
        MICROBATCHES,
        loss_fn=lambda logits, targets: cross_entropy(logits, targets) / divisor,
        scale_grads=scale_grads,
    )
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95))
corpus = torch.randint(1, 5, (7, 16, 13), generator=torch.Generator().manual_seed(4)).cumsum(-1) % VOCAB

for it, batch in enumerate(corpus):
    optimizer.zero_grad()
    for chunk in batch.chunk(args.accum):
        inputs, targets = chunk[:, :-1].contiguous(), chunk[:, 1:].contiguous()
        if not pipelined:
            cross_entropy(model(inputs), targets).backward()
        elif rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)
    if pipelined and args.tie and args.bug != "tie-sync":
        dist.all_reduce(model.wte.weight.grad)
    if args.clip:
        owned = [p.grad for name, p in model.named_parameters() if model.first or name != "wte.weight"]
        squared = nn.utils.get_total_norm(owned).square()
        if pipelined and args.bug != "stage-norm":
            dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(model.parameters(), args.clip, squared.sqrt())
    optimizer.step()
    if rank == 0:
        print(f"iteration {it} finished")

if pipelined:
    dist.barrier()
    dist.destroy_process_group()
