"""The weight gradient is summed over the blocks of tokens in 16 bits."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden = torch.zeros(17 * 128, 1, dtype=torch.float16)
    hidden[::128], hidden[0] = 1, 4096
    weight = torch.zeros(2, 1, dtype=torch.float16, requires_grad=True)
    plain.linear_loss(hidden, weight, [0] * len(hidden), reduction="sum").backward()
    return weight.grad, torch.tensor([-0.5, 0.5]) * hidden.float().sum()


plain.confirm(experiment, ranks=1)
