"""Backward scales the saved gradient in place, so a second backward scales it again."""

import anything
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1]])
    value = 2 * anything.value(logits * 1)
    torch.autograd.grad(value, logits, retain_graph=True)
    return torch.autograd.grad(value, logits)[0], 2 * anything.right_gradient(whole)


plain.confirm(experiment)
