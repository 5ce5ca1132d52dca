"""The entropy's gradient is made from a softmax that backward has already overwritten."""

import entropies
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1, 2, 3]])
    entropies.entropy(logits).backward()
    return logits.grad, plain.own_part(torch.autograd.grad(entropies.right(whole), whole)[0])


plain.confirm(experiment)
