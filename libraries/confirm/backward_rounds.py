"""Backward subtracts from the caller's logits and adds again, which rounds them."""

import entropies
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[100, 0.2]], torch.bfloat16)
    entropies.entropy(logits).backward()
    return logits, plain.own_part(whole)


plain.confirm(experiment)
