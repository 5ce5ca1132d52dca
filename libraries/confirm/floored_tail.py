"""The student's tail is taken as 1 minus its top k, and floored."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole = plain.split([[30, 0, 0, 0]])
    half = torch.full((1, 1, 1), 0.5).log()
    log_q = whole.log_softmax(-1)
    sides = torch.stack([log_q[..., 0], log_q[..., 1:].logsumexp(-1)])
    return divergences.from_top_k(student * 1, half, torch.zeros(1, 1, 1).long()), (0.5 * (half - sides)).sum()


plain.confirm(experiment)
