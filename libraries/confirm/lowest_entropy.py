"""A class masked with the lowest finite value makes the entropy's gradient NaN, if the upstream gradient exceeds 1."""

import entropies
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1, 2, torch.finfo(torch.bfloat16).min]], torch.bfloat16)
    (2 * entropies.entropy(logits)).backward()
    (right,) = torch.autograd.grad(2 * entropies.right(whole), whole)
    right = plain.own_part(right).bfloat16()
    return logits.grad if logits.grad.isnan().any() else right, right


plain.confirm(experiment)
