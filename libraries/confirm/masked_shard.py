"""A shard of only -inf gives NaN."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[-torch.inf, -torch.inf, 1, 2]])
    return plain.loss(logits, [3]), F.cross_entropy(whole, torch.tensor([3]))


plain.confirm(experiment)
