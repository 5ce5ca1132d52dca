"""Fine-tune a language model with its head sharded by vocabulary, beside a one-process run of the same steps.

pip install ".[examples]"
torchrun --standalone --nproc-per-node 2 examples/finetune_sharded_head.py
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import impls

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def train(name: str, ids: Tensor, classes: slice, loss_of: Loss, steps: int) -> list[float]:
    """Train the model's body, and these classes of a head that is no longer tied to the embedding."""
    model = AutoModelForCausalLM.from_pretrained(name).to(ids.device).eval()  # no dropout, so runs compare
    head = torch.nn.Parameter(model.get_output_embeddings().weight[classes].detach().clone())
    optimizer = torch.optim.SGD([*model.base_model.parameters(), head], lr=5e-4)
    losses = []
    for _ in range(steps):
        loss = loss_of(model.base_model(ids[:, :-1]).last_hidden_state, head, ids[:, 1:])
        optimizer.zero_grad()
        loss.backward()  # the hidden gradient is summed over the ranks, so the bodies stay alike
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", default=5, type=int)
    arguments = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    ids = tokenizer(text, return_tensors="pt").input_ids[0, :128].view(2, 64).to(device)
    width = -(-len(tokenizer) // dist.get_world_size())  # 50,257 classes: the last shard is shorter
    start = dist.get_rank() * width

    def sharded(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return impls.linear_cross_entropy(
            hidden, head, target, group=dist.group.WORLD, vocab_start=start, reduction="mean"
        )

    def plain(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, head).flatten(0, 1), target.flatten())

    ours = train(arguments.model, ids, slice(start, start + width), sharded, arguments.steps)
    first = dist.get_rank() == 0
    dist.destroy_process_group()
    if first:
        theirs = train(arguments.model, ids, slice(None), plain, arguments.steps)
        for step, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            print(f"step {step}: sharded {a:.6f}, one process {b:.6f}")
        print(f"largest difference: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.2e}")


if __name__ == "__main__":
    main()
