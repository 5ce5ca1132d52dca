"""A script that is written for CUDA and NCCL alone. Its arguments are words that switch things on."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

assert torch.cuda.is_available()
rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
torch.cuda.set_device(rank)
model = trained = torch.compile(nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11)).cuda())
if ranks > 1:
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    trained = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
if "graphs" in sys.argv:
    torch.cuda.CUDAGraph()
optimizer, loader = torch.optim.AdamW(model.parameters(), fused=True), torch.cuda.Stream()
for step in range(2):
    rows = torch.randint(11, (4, 6), generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank].pin_memory()
    with torch.cuda.stream(loader):
        rows = rows.to(f"cuda:{rank}", non_blocking=True)
    torch.cuda.current_stream().wait_stream(loader)
    loss = F.cross_entropy(trained(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    (loss * (ranks if "bug" in sys.argv else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
print("peak", torch.cuda.max_memory_allocated())
