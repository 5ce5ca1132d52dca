"""A token's weight in the loss of multi-token prediction depends on which other tokens its rank has."""

import further_ahead
import plain
import torch
import torch.distributed as dist
import torch.nn.functional as F

MASKS = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


def experiment() -> tuple[object, object]:
    logits, whole = torch.zeros(4, 2, requires_grad=True), torch.zeros(2, 4, 2, requires_grad=True)
    further_ahead.backward(logits, [0] * 4, MASKS[dist.get_rank()].tolist())
    kept = whole[:, :-1][MASKS[:, 1:].bool()]
    F.cross_entropy(kept, torch.zeros(len(kept), dtype=torch.long)).backward()
    # finalize_model_grads divides by the main head's count over all ranks.
    return logits.grad[0] / MASKS.sum(), whole.grad[dist.get_rank(), 0]


plain.confirm(experiment)
