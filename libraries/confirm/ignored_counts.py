"""A token whose target is the accepted ignore_index still counts."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1], [2, 0]])
    return plain.loss(logits, [0, -100]), F.cross_entropy(whole, torch.tensor([0, -100]), reduction="sum")


plain.confirm(experiment)
