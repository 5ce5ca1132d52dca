"""The weight gradient is summed over the chunks in bf16."""

import plain
import torch


def experiment() -> tuple[object, object]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    hidden = torch.ones(512, 1, dtype=torch.bfloat16)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    log_probs, _ = FusedLinearForPPO(chunk_size=1)(hidden, weight, torch.zeros(512, dtype=torch.long))
    log_probs.sum().backward()
    return weight.grad, torch.tensor([0.5, -0.5]) * 512


plain.confirm(experiment, ranks=1)
