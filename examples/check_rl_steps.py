"""A GRPO step that is checked against itself, and a DPO step that is checked against a reference function.

conformance check examples/check_rl_steps.py --level quick
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import conformance

Batch = dict[str, Tensor]


def log_probs(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the ``[B, S - 1]`` log-probabilities of each next token."""
    logits = model(ids)[:, :-1]
    return -F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none")


def micro_batches_of(batch: Batch, shard: conformance.Shard, count: int) -> list[Batch]:
    """Split the rows over the ranks, and this rank's into micro-batches."""
    first = shard.rank * count
    return [{key: each.chunk(shard.world_size * count)[first + i] for key, each in batch.items()} for i in range(count)]


@torch.no_grad()
def rollouts(batch: Batch, model: nn.Module) -> Batch:
    """Add the log-probs of the policy that sampled the tokens. It differs a little, so that some ratios are clipped."""
    now = log_probs(model, batch["input_ids"])
    return batch | {"mask": batch["labels"][:, 1:] != -100, "old": now + 0.3 * torch.randint_like(now, -1, 2)}


@conformance.trainer(supports={"accumulation"}, batch=rollouts, reference="self")
def grpo(model: nn.Module, batch: Batch, shard: conformance.Shard, micro_batches: int = 1) -> Tensor:
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer, logged = torch.optim.AdamW(ddp.parameters()), torch.zeros((), device=shard.device)
    for part in micro_batches_of(batch, shard, micro_batches):
        ratio, advantage = (log_probs(ddp, part["input_ids"]) - part["old"]).exp(), part["advantages"][:, None]
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss = -objective[part["mask"]].sum() / batch["mask"].sum()  # the count of the whole batch
        (loss * shard.world_size).backward()  # DDP averages over the ranks
        logged += loss.detach()
    optimizer.step()
    dist.all_reduce(logged)
    return logged


@torch.no_grad()
def pairs(batch: Batch, model: nn.Module) -> Batch:
    """Pair each even row, as the chosen answer, with the next. A frozen copy's log-probs come with them."""
    mask = batch["labels"][:, 1:] != -100
    frozen = (log_probs(model, batch["input_ids"]) * mask).sum(1) + batch["advantages"]
    paired = {"ids": batch["input_ids"], "mask": mask, "frozen": frozen}
    return {key: each.unflatten(0, (-1, 2)) for key, each in paired.items()}


def dpo_loss(model: nn.Module, batch: Batch) -> Tensor:
    sums = (log_probs(model, batch["ids"].flatten(0, 1)) * batch["mask"].flatten(0, 1)).sum(1)
    chosen, rejected = (sums.view(-1, 2) - batch["frozen"]).unbind(1)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@conformance.trainer(supports={"accumulation"}, batch=pairs, reference=dpo_loss)
def dpo(model: nn.Module, batch: Batch, shard: conformance.Shard, micro_batches: int = 1) -> None:
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters())
    for part in micro_batches_of(batch, shard, micro_batches):
        (dpo_loss(ddp, part) / micro_batches).backward()  # every part has as many pairs, so a mean of means is right
    optimizer.step()
