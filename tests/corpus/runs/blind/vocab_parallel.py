"""A fixed-window language model with its embedding, MLP and loss split over a tensor-parallel mesh."""

import argparse
import contextlib
import os
from collections import OrderedDict

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
bf16 = parser.parse_args().dtype == "bf16"
world = int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(31)
model = nn.Sequential(
    OrderedDict(
        embed=nn.Embedding(64, 12),
        window=nn.Flatten(),
        up=nn.Linear(48, 64),
        act=nn.Tanh(),
        down=nn.Linear(64, 32),
        norm=nn.LayerNorm(32),
        head=nn.Linear(32, 64, bias=False),
    )
)
if world > 1:
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (world,)), plan)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=False)

for context in torch.randint(64, (8, 40, 4), generator=torch.Generator().manual_seed(32)):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        logits = model(context)
    with loss_parallel() if world > 1 else contextlib.nullcontext():
        nn.functional.cross_entropy(logits.float(), (context[:, -1] + 5) % 64).backward()
    optimizer.step()
    optimizer.zero_grad()

if world > 1:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
