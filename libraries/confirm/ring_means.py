"""The ranks' means are averaged, however many tokens each has."""

import loading
import plain
import torch
import torch.distributed as dist
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    whole, labels = torch.zeros(1, 4, 2), torch.tensor([[-100, -100, -100, 0]])
    got = loading.openrlhf().GPTLMLoss(dist.group.WORLD)(whole.chunk(2, 1)[dist.get_rank()], labels)
    return got, F.cross_entropy(whole[0, :-1], labels[0, 1:])


plain.confirm(experiment)
