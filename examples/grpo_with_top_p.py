"""One GRPO update of distilgpt2 on 2 x 2 ranks, whose gradients are compared with those of one process.

The answers are sampled with top-p, and their log-probs are taken over the classes that sampling kept. The rows are
split over dp and two micro-batches, and the head's 50,257 classes over tp.

pip install ".[examples]"
torchrun --standalone --nproc-per-node 4 examples/grpo_with_top_p.py
conformance check examples/grpo_with_top_p.py --level quick   # the same step on a tiny GPT-2, in every split
"""

import argparse
import copy
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import conformance
import impls

Batch = dict[str, Tensor]
TEMPERATURE, TOP_P, TOP_K, CLIP, ENTROPY_BONUS = 0.8, 0.9, 64, 0.2, 0.01


def objective(log_probs: Tensor, entropy: Tensor, batch: Batch) -> Tensor:
    """Return each token's clipped policy loss, less a bonus for its entropy."""
    ratio, advantage = (log_probs - batch["old"]).exp(), batch["advantages"][:, None]
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage) - ENTROPY_BONUS * entropy


class Policy(nn.Module):
    """A GPT-2 that returns its targets' log-probs and entropy. FSDP gathers the head's weight only inside forward."""

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        hidden = self.model.transformer(batch["inputs"], use_cache=False).last_hidden_state
        options = {"candidates": batch["candidates"], "temperature": TEMPERATURE, "return_entropy": True}
        return impls.linear_log_probs(hidden, self.model.lm_head.weight, batch["targets"], **options)


def update(model: GPT2LMHeadModel, batch: Batch, mesh: DeviceMesh, micro_batches: int) -> Tensor:
    """Shard the model in place, take one optimizer step on this rank's rows of ``batch``, and return the loss."""
    plan = {"transformer.wte": RowwiseParallel(input_layouts=Replicate()), "lm_head": ColwiseParallel()}
    parallelize_module(model, mesh["tp"], plan)
    model.lm_head.weight = model.transformer.wte.weight
    policy, dp = fully_shard(Policy(model), mesh=mesh["dp"]), mesh["dp"]
    optimizer = torch.optim.SGD(policy.parameters(), 1e-3, foreach=False)

    answers = (batch["targets"] != -100).any(1).sum()  # of the whole step
    logged = torch.zeros((), device=answers.device)
    for index in range(dp.get_local_rank() * micro_batches, (dp.get_local_rank() + 1) * micro_batches):
        part = {name: each.chunk(dp.size() * micro_batches)[index] for name, each in batch.items()}
        losses, mask = objective(*policy(part), part), part["targets"] != -100
        # FSDP averages the ranks' gradients.
        loss = impls.reduce_tokens(
            losses, mask, dp_group=dp.get_group(), mean_over="sequences", count=answers, combine="mean"
        )
        loss.backward()
        logged += loss.detach()
    optimizer.step()
    dist.all_reduce(logged, group=dp.get_group())
    return logged / dp.size()


def masked_log_probs(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Compute the log-probs and the entropy in plain PyTorch, by masking whole logits."""
    logits, targets = model(batch["inputs"]).logits / TEMPERATURE, batch["targets"].clamp(min=0).unsqueeze(-1)
    ids = torch.cat([targets, torch.where(batch["candidates"] < 0, targets, batch["candidates"])], -1)
    left_out = torch.ones_like(logits, dtype=torch.bool).scatter(-1, ids, False)
    logs = logits.masked_fill(left_out, -math.inf).log_softmax(-1)
    return logs.gather(-1, targets).squeeze(-1), -(logs.exp() * logs.masked_fill(left_out, 0)).sum(-1)


def loss_in_one_process(model: nn.Module, batch: Batch) -> Tensor:
    losses, mask = objective(*masked_log_probs(model, batch), batch), batch["targets"] != -100
    return torch.stack([row[kept].mean() for row, kept in zip(losses, mask, strict=True) if kept.any()]).mean()


def top_p(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities and ids of the classes that sampling keeps, ``[..., k]``, padded with 0 and -1."""
    probs, ids = (logits / TEMPERATURE).softmax(-1).topk(min(TOP_K, logits.shape[-1]))
    dropped = probs.cumsum(-1) - probs >= TOP_P
    return probs.masked_fill(dropped, 0), ids.masked_fill(dropped, -1)


@torch.no_grad()
def with_old_log_probs(model: nn.Module, batch: Batch) -> Batch:
    """Add the log-probs of the policy that sampled. It is a few updates behind, so that some ratios are clipped."""
    now = masked_log_probs(model, batch)[0]
    return batch | {"old": now + 0.3 * torch.randint_like(now, -1, 2)}


@torch.no_grad()
def roll_out(model: nn.Module, prompts: Tensor, group_size: int = 4, length: int = 16) -> Batch:
    """Sample a group of answers to each prompt, of different lengths, and reward them for not repeating a token."""
    ids, kept = prompts.repeat_interleave(group_size, 0), []
    for _ in range(length):
        probs, candidates = top_p(model(ids, logits_to_keep=1).logits[:, -1])
        ids = torch.cat([ids, candidates.gather(1, probs.multinomial(1))], 1)
        kept.append(candidates)
    steps, prompt = torch.arange(ids.shape[1] - 1, device=ids.device), prompts.shape[1] - 1
    is_answer = (steps >= prompt) & (steps < prompt + torch.randint_like(ids[:, :1], 2, length + 1))
    rewards = torch.tensor([len(row[1:][own].unique()) for row, own in zip(ids, is_answer, strict=True)])
    rewards = rewards.to(ids.device).float().view(-1, group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    candidates = nn.functional.pad(torch.stack(kept, 1), (0, 0, prompt, 0), value=-1)  # a prompt was not sampled
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:].masked_fill(~is_answer, -100), "candidates": candidates}
    return with_old_log_probs(model, batch | {"advantages": advantages.flatten()})


def tiny_gpt2(vocab_size: int) -> nn.Module:
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, **sizes)).eval()


@torch.no_grad()
def as_rollouts(batch: Batch, model: nn.Module) -> Batch:
    """Take the suite's rows for answers: each label joins its position's candidates, in place of the last."""
    inputs, targets = batch["input_ids"][:, :-1], batch["labels"][:, 1:]
    candidates = top_p(model(inputs).logits)[1]
    last = torch.where((candidates[..., :-1] == targets[..., None]).any(-1), -1, targets.clamp(min=-1))
    candidates = torch.cat([candidates[..., :-1], last[..., None]], -1)
    rollouts = {"inputs": inputs, "targets": targets, "candidates": candidates, "advantages": batch["advantages"]}
    return with_old_log_probs(model, rollouts)


@conformance.trainer(
    mesh_dims={"dp", "tp"}, supports={"accumulation"}, model=tiny_gpt2, batch=as_rollouts, reference=loss_in_one_process
)
def grpo(model: GPT2LMHeadModel, batch: Batch, shard: conformance.Shard, micro_batches: int = 1) -> Tensor:
    return update(model, batch, shard.mesh, micro_batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()  # no dropout, so runs compare

    plain, shared = None, [None]
    if dist.get_rank() == 0:
        text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
        prompts = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :16].view(2, 8)
        torch.manual_seed(0)
        plain, shared = copy.deepcopy(model), [{k: v.cpu() for k, v in roll_out(model, prompts.to(device)).items()}]
    dist.broadcast_object_list(shared)
    batch = {key: each.to(device) for key, each in shared[0].items()}

    loss = update(model, batch, mesh, micro_batches=2)
    ours = {key: parameter.grad.full_tensor() for key, parameter in model.named_parameters()}
    if plain is not None:
        right = loss_in_one_process(plain, batch)
        right.backward()
        difference = max((ours[key] - each.grad).abs().max() for key, each in plain.named_parameters())
        largest = max(each.grad.abs().max() for each in plain.parameters())
        print(f"sharded {loss:.6f}, one process {right:.6f}")
        print(f"largest difference of a gradient: {difference:.2e}, where the largest gradient is {largest:.3g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
