"""Label smoothing is spread over the local shard alone."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 0, 2, 2]])
    # They spread 0.1 over the 3 wrong classes, which is PyTorch's 0.1 * 4 / 3 over all 4.
    return plain.loss(logits, [0], smoothing=0.1), F.cross_entropy(whole, torch.tensor([0]), label_smoothing=0.4 / 3)


plain.confirm(experiment)
