"""The suite's batch as the rows, micro-batches and losses that other libraries take."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from conformance.core.declaration import Shard

Batch = dict[str, Tensor]
Row = TypeVar("Row")
IGNORED = -100


def rows(batch: Batch) -> list[Batch]:
    """Return one dict of ``[S]`` tensors for each row. They are on the CPU, where a data loader expects them."""
    keys = ("input_ids", "labels", "attention_mask")
    return [{key: batch[key][index].cpu() for key in keys} for index in range(len(batch["labels"]))]


def in_turn(items: Sequence[Row], ranks: int, micro_batches: int) -> list[Row]:
    """Reorder ``items`` so that a loader which deals micro-batches round-robin gives each rank a contiguous block.

    The suite's batches assume such blocks: one that is meant to leave rank 0 with no labels masks the first rows.
    """
    order = torch.arange(len(items)).view(ranks, micro_batches, -1).transpose(0, 1)
    return [items[index] for index in order.flatten().tolist()]


def own_rows(batch: Batch, shard: Shard) -> list[Batch]:
    """Return this rank's contiguous, equal share of the global batch, as one dict of CPU tensors for each row."""
    count = len(batch["labels"]) // shard.world_size
    return rows(batch)[shard.rank * count :][:count]


def repeated_pair(batch: Batch) -> Batch:
    """Return a batch whose ``input_ids`` repeat the first two rows, all attended, with labels at the same positions.

    A mixture-of-experts router's auxiliary loss is not a sum over tokens, so it normally depends on how the rows are
    split over ranks and micro-batches. On this batch it does not.
    """
    ids = batch["input_ids"][:2].repeat(len(batch["labels"]) // 2, 1)
    labels = ids.masked_fill(batch["labels"] == IGNORED, IGNORED)
    return batch | {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}


def count_tokens(batch: Batch) -> Tensor:
    """Count the tokens that have a next-token loss: the labels other than -100, after each row's first position."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def next_token_loss(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction)


def mean_over_ranks(loss: Tensor, shard: Shard) -> Tensor:
    total = loss.detach().clone()
    dist.all_reduce(total, group=shard.group)
    return total / shard.world_size
