"""A -inf logit at a shard's edge makes the loss NaN, though its class is not among the teacher's top k."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole = plain.split([[0, 1, -torch.inf, 3]])
    log_probs, ids = torch.zeros(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.long)
    return divergences.from_top_k(student * 1, log_probs, ids), -whole.log_softmax(-1)[0, 0]


plain.confirm(experiment)
