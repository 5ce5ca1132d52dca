"""A rank with no classes leaves out a collective and raises, and the others wait for it."""

import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1, 2, 3, 4]])
    right = F.cross_entropy(whole, torch.tensor([0]))
    try:
        return plain.loss(logits, [0], classes=5), right
    except (RuntimeError, IndexError) as error:
        return f"{type(error).__name__} on the last rank", right


plain.confirm(experiment, ranks=4)
