"""The target's logit is summed from 16-bit products and the log-sum-exp is not, so the two don't cancel."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden, weight = torch.tensor([[3.0]], dtype=torch.float16), torch.tensor([[33.34]], dtype=torch.float16)
    return plain.linear_loss(hidden, weight, [0]), torch.zeros(())


plain.confirm(experiment, ranks=1)
