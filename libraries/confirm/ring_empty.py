"""The mean over an empty batch is NaN, though the mean over only ignored tokens is 0."""

import loading
import plain
import torch
import torch.distributed as dist


def experiment() -> tuple[object, object]:
    loss = loading.openrlhf().GPTLMLoss(dist.group.WORLD)
    return tuple(loss(torch.zeros(rows, 2, 2), torch.full((rows, 4), -100)) for rows in (0, 1))


plain.confirm(experiment)
