"""The two ways to scale a loss in accelerate's guide to gradient accumulation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from conformance.adapters.trainers import batches
from conformance.adapters.trainers.batches import Batch
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import trainer


@trainer(
    supports={"accumulation"}, imports="accelerate", note="the guide's first loop, on each micro-batch's mean loss"
)
def accelerate(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    """Run one step that accumulates each micro-batch's mean loss. Return the mean of those means over all ranks."""
    losses = []
    with _prepared(model, batch, shard, micro_batches) as (accelerator, wrapped, optimizer, loader):
        for part in loader:
            with accelerator.accumulate(wrapped):
                losses.append(batches.next_token_loss(wrapped(part["input_ids"]), part["labels"]))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
    return batches.mean_over_ranks(torch.stack(losses).mean(), shard)


@trainer(
    supports={"accumulation"},
    imports="accelerate",
    note="the loss is scaled as the guide says for samples of variable size, with labels counted after the shift",
)
def accelerate_token_count(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    """Run one step that divides the summed token losses by the global token count, and return that mean loss."""
    losses = []
    with _prepared(model, batch, shard, micro_batches) as (accelerator, wrapped, optimizer, loader):
        parts = list(loader)
        count = accelerator.gather(sum(map(batches.count_tokens, parts))).sum()
        for part in parts:
            with contextlib.nullcontext() if part is parts[-1] else accelerator.no_sync(wrapped):
                total = batches.next_token_loss(wrapped(part["input_ids"]), part["labels"], "sum")
                # accelerate divides by the micro-batches, and DDP by the ranks.
                losses.append(total * micro_batches * accelerator.num_processes / count)
                accelerator.backward(losses[-1])
        optimizer.step()
    return batches.mean_over_ranks(torch.stack(losses).mean(), shard)


@contextlib.contextmanager
def _prepared(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int) -> Iterator[tuple[Any, ...]]:
    """Yield a new ``Accelerator``, and the model, optimizer and loader that it has prepared."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    rows: Any = batches.in_turn(batches.rows(batch), shard.world_size, micro_batches)
    loader = DataLoader(rows, len(rows) // shard.world_size // micro_batches)
    try:
        accelerator = Accelerator(cpu=shard.device.type == "cpu", gradient_accumulation_steps=micro_batches)
        yield accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
