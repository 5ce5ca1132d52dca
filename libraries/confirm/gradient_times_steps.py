"""With the steps split over the ranks, the gradient is the right one times their number."""

import loading
import plain
import torch
import torch.distributed as dist
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    # Its backward pins an index and moves it to the GPU.
    tensor = torch.tensor
    torch.tensor = lambda *arguments, pin_memory=False, **keywords: tensor(*arguments, **keywords)
    torch.Tensor.cuda = lambda self, non_blocking: self

    rank = dist.get_rank()
    own_group = [dist.new_group([each]) for each in range(2)][rank]
    whole, target, steps = (
        torch.zeros(1, 4, 2, requires_grad=True),
        torch.zeros(1, 4, dtype=torch.long),
        [rank, 3 - rank],
    )
    logits = whole[:, steps].detach().requires_grad_()
    function = loading.skyrl().from_parallel_logits_to_logprobs
    (-function(logits, target, 0, 2, own_group, cp_group=dist.group.WORLD).sum()).backward()
    F.cross_entropy(whole[0, :-1], target[0, 1:], reduction="sum").backward()
    return logits.grad[0, 0], whole.grad[0, rank]


plain.confirm(experiment)
