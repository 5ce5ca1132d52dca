"""Label smoothing takes the log of a probability that underflowed."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, -200, -200, -200]])
    smoothing = 0.4 / 3 if plain.LIBRARY in ("megatron", "rlinf-loss") else 0.1  # by each one's own convention
    return plain.loss(logits, [0], smoothing=0.1), F.cross_entropy(whole, torch.tensor([0]), label_smoothing=smoothing)


plain.confirm(experiment)
