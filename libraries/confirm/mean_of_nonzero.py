"""The mean divides by the number of losses that are not 0."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1], [0, 30]])
    return plain.loss(logits, [0, 1], reduction="mean"), F.cross_entropy(whole, torch.tensor([0, 1]))


plain.confirm(experiment)
