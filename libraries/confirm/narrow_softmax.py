"""The softmax is rounded to 16 bits before the 1 of the target is subtracted."""

import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[-7, 0]], torch.bfloat16)
    plain.loss(logits * 1, [1]).backward()
    return logits.grad, plain.right_gradient(whole, [1]).bfloat16()


plain.confirm(experiment)
