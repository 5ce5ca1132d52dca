"""The ranks' log-probabilities differ in their last bits."""

import plain
import torch
import torch.distributed as dist


def experiment() -> tuple[object, object]:
    differing = 0
    for step in range(100):
        logits, _ = plain.split([[0, 1, 2, step / 50]])
        own = plain.skyrl_support(logits, torch.tensor([[0]])).logprobs.detach()
        both = [torch.empty_like(own), torch.empty_like(own)]
        dist.all_gather(both, own)
        differing += not torch.equal(*both)
    return differing, 0


plain.confirm(experiment)
