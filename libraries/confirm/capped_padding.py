"""The soft cap turns the -inf that pads a kernel's block into a finite logit."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden, weight = torch.ones(1, 1, dtype=torch.float16), torch.full((2, 1), -100.0, dtype=torch.float16)
    return plain.linear_loss(hidden, weight, [0], softcap=30.0), torch.tensor(2.0).log()


plain.confirm(experiment, ranks=1)
