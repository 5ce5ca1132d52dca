"""A class id out of range reads the memory beyond the weight."""

import plain
import torch


def experiment() -> tuple[object, object]:
    memory = torch.tensor([[0.0], [0.0], [7.0]], dtype=torch.float16)
    value = plain.linear_loss(torch.ones(1, 1, dtype=torch.float16), memory[:2], [2])
    return "an error, or NaN" if value.isnan() else value, "an error, or NaN"


plain.confirm(experiment, ranks=1)
