"""Train distilgpt2 with FSDP2 times tensor parallelism, and compare each step's gradients with one process's.

A step has two micro-batches, whose prompts are masked unevenly. The one process has the model's own loss.

pip install ".[examples]"
torchrun --standalone --nproc-per-node 4 examples/train_fsdp_with_tp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import impls

PROMPTS = (2, 28, 20, 9)  # the masked tokens of each row, of 32
LEARNING_RATE = 5e-4


def load(name: str, device: torch.device) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name).to(device).eval()  # no dropout, so runs compare


def parallelize(model: nn.Module, mesh: DeviceMesh) -> None:
    """Split the tied embedding and head by their 50,257 classes over tp, and then everything over dp."""
    impls.fuse_head(model, dp_group=mesh.get_group("dp"), combine="mean")  # FSDP averages the gradients
    plan = {"transformer.wte": RowwiseParallel(input_layouts=Replicate()), "lm_head": ColwiseParallel()}
    parallelize_module(model, mesh["tp"], plan)
    model.lm_head.weight = model.transformer.wte.weight
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])


def accumulate(model: nn.Module, ids: Tensor, labels: Tensor, dp: DeviceMesh) -> Tensor:
    """Backward through this rank's rows, one at a time. Returns the step's loss."""
    count = (labels[:, 1:] != -100).sum()  # after the shift, over all micro-batches and then all ranks
    dist.all_reduce(count, group=dp.get_group())
    total = torch.zeros((), device=ids.device)
    for row, own_labels in zip(ids.split(1), labels.split(1), strict=True):
        loss = model(input_ids=row, labels=own_labels, num_items_in_batch=count).loss
        loss.backward()
        total += loss.detach()
    dist.all_reduce(total, group=dp.get_group())
    return total / dp.size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", default=2, type=int)
    arguments = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0, :128].view(4, 32)
    ids, labels = ids.to(device), ids.masked_fill(torch.arange(32) < torch.tensor(PROMPTS)[:, None], -100).to(device)
    own_rows = [each.chunk(2)[mesh.get_local_rank("dp")] for each in (ids, labels)]

    sharded = load(arguments.model, device)
    parallelize(sharded, mesh)
    plain = load(arguments.model, device) if dist.get_rank() == 0 else None
    optimizers = [torch.optim.SGD(each.parameters(), LEARNING_RATE, foreach=False) for each in (sharded, plain) if each]
    for step in range(arguments.steps):
        loss = accumulate(sharded, *own_rows, mesh["dp"])
        ours = {name: parameter.grad.full_tensor() for name, parameter in sharded.named_parameters()}
        if plain is not None:
            right = plain(input_ids=ids, labels=labels).loss
            right.backward()
            theirs = {name: parameter.grad for name, parameter in plain.named_parameters()}
            difference = max((ours[name] - gradient).abs().max() for name, gradient in theirs.items())
            largest = max(gradient.abs().max() for gradient in theirs.values())
            print(f"step {step}: sharded {loss:.6f}, one process {right:.6f}")
            print(f"  largest difference of a gradient: {difference:.2e}, where the largest gradient is {largest:.3g}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
