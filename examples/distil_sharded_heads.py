"""Distil gpt2 into distilgpt2 with both heads sharded by vocabulary, beside a one-process run in plain torch.

pip install ".[examples]"
torchrun --standalone --nproc-per-node 2 examples/distil_sharded_heads.py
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

TEMPERATURE = 2.0

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def train(arguments: argparse.Namespace, ids: Tensor, classes: slice, loss_of: Loss) -> list[float]:
    """Train the student's body, and these classes of a head that is no longer tied to the embedding."""
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name).to(ids.device).eval()  # no dropout, so runs compare
        for name in (arguments.student, arguments.teacher)
    )
    with torch.no_grad():
        teachers = teacher.base_model(ids).last_hidden_state, teacher.get_output_embeddings().weight[classes]
    head = torch.nn.Parameter(student.get_output_embeddings().weight[classes].detach().clone())
    optimizer = torch.optim.SGD([*student.base_model.parameters(), head], lr=5e-4)
    losses = []
    for _ in range(arguments.steps):
        loss = loss_of(student.base_model(ids).last_hidden_state, head, *teachers) * TEMPERATURE**2
        optimizer.zero_grad()
        loss.backward()  # the hidden gradient is summed over the ranks, so the bodies stay alike
        optimizer.step()
        losses.append(loss.item())
    return losses


def plain(hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    student, teacher = (
        F.log_softmax(F.linear(*factors).flatten(0, 1) / TEMPERATURE, -1)
        for factors in ((hidden, head), (teacher_hidden, teacher_head))
    )
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--steps", default=5, type=int)
    arguments = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    tokenizer = AutoTokenizer.from_pretrained(arguments.student)
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    ids = tokenizer(text, return_tensors="pt").input_ids[0, :128].view(2, 64).to(device)
    width = -(-len(tokenizer) // dist.get_world_size())  # 50,257 classes: the last shard is shorter
    start = dist.get_rank() * width

    def sharded(*factors: Tensor) -> Tensor:
        return impls.linear_distillation(
            *factors, group=dist.group.WORLD, vocab_start=start, temperature=TEMPERATURE, reduction="mean"
        )

    ours = train(arguments, ids, slice(start, start + width), sharded)
    first = dist.get_rank() == 0
    dist.destroy_process_group()
    if first:
        theirs = train(arguments, ids, slice(None), plain)
        for step, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            print(f"step {step}: sharded {a:.6f}, one process {b:.6f}")
        print(f"largest difference: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.2e}")


if __name__ == "__main__":
    main()
