"""A second backward silently gives another gradient."""

import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1]])
    loss = plain.loss(logits, [0])
    torch.autograd.grad(loss, logits, retain_graph=True)
    return torch.autograd.grad(loss, logits)[0], plain.right_gradient(whole, [0])


plain.confirm(experiment)
