"""With no tokens, the result is cut off from the weight, which gets no gradient."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden, weight = torch.zeros(0, 1, requires_grad=True), torch.zeros(2, 1, requires_grad=True)
    scores = plain.skyrl_scores(hidden, torch.zeros(0, dtype=torch.long), weight=weight)
    (scores.logprobs.sum() + hidden.sum()).backward()
    return weight.grad, torch.zeros(2)


plain.confirm(experiment)
