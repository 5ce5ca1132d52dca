"""Strided targets are read as if they were contiguous."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1], [0, 3]])
    target = torch.tensor([[0, 0, 1, 1]])[:, ::2]
    return plain.loss(logits, target), F.cross_entropy(whole, target[0], reduction="sum")


plain.confirm(experiment)
