"""The labels are shifted after they are split, so the last position of each rank but the last has no loss."""

import loading
import plain
import torch
import torch.distributed as dist
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    whole, labels = torch.tensor([[[0.0, 0], [0, 9], [0, 0], [0, 0]]]), torch.zeros(1, 4, dtype=torch.long)
    got = loading.openrlhf().GPTLMLoss(dist.group.WORLD)(whole.chunk(2, 1)[dist.get_rank()], labels)
    return got, F.cross_entropy(whole[0, :-1], labels[0, 1:])


plain.confirm(experiment)
