"""The weight gradient is summed over the chunks in fp16, so a partial sum overflows though the total fits."""

import plain
import torch


def experiment() -> tuple[object, object]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    hidden = torch.ones(5, 1, dtype=torch.float16)
    weight = torch.zeros(2, 1, dtype=torch.float16, requires_grad=True)
    log_probs, _ = FusedLinearForPPO(chunk_size=1)(hidden, weight, torch.tensor([0, 0, 0, 1, 1]))
    (60000 * log_probs).sum().backward()
    return weight.grad, torch.tensor([0.5, -0.5]) * 60000


plain.confirm(experiment, ranks=1)
