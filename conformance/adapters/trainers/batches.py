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
    """Order the items for a loader that deals batches to the ranks in turn, so that each rank gets one block of them.

    The suite lays its masks out for blocks: only then does ``first_rank_idle`` leave a rank with nothing to learn.
    """
    order = torch.arange(len(items)).view(ranks, micro_batches, -1).transpose(0, 1)
    return [items[index] for index in order.flatten().tolist()]


def own_rows(batch: Batch, shard: Shard) -> list[Batch]:
    """Return this rank's block of the rows."""
    count = len(batch["labels"]) // shard.world_size
    return rows(batch)[shard.rank * count :][:count]


def repeated_pair(batch: Batch) -> Batch:
    """Give every pair of rows the tokens of the first pair, unpadded, and keep which positions have a label.

    A router's auxiliary loss is not a sum over tokens, so it rightly depends on the split. On this batch it does not.
    """
    ids = batch["input_ids"][:2].repeat(len(batch["labels"]) // 2, 1)
    labels = ids.masked_fill(batch["labels"] == IGNORED, IGNORED)
    return batch | {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}


def count_tokens(batch: Batch) -> Tensor:
    """Count the labels that are left after the shift."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def next_token_loss(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction)


def mean_over_ranks(loss: Tensor, shard: Shard) -> Tensor:
    total = loss.detach().clone()
    dist.all_reduce(total, group=shard.group)
    return total / shard.world_size
