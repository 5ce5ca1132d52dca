"""One -inf column makes the entropy NaN."""

import entropies
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1, 2, -torch.inf]])
    return entropies.entropy(logits), entropies.right(whole)


plain.confirm(experiment)
