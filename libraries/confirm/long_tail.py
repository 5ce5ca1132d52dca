"""PyTorch's fp32 softmax on a CPU drops part of a long tail, and the entropy's gradient inherits the error."""

import entropies
import plain
import torch


def experiment() -> tuple[object, object]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    logits, whole = plain.split([[0] + [-17] * 8191])
    _, entropy = FusedLinearForPPO()(torch.ones(1, 1), logits.reshape(-1, 1), torch.tensor([0]))
    entropy.backward()
    entropies.right(whole).backward()
    return logits.grad[0, 0, 0], whole.grad[0, 0]


plain.confirm(experiment, ranks=1)
