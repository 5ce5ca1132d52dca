"""Each product of a logit's dot product is rounded to 16 bits."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden = torch.tensor([[3, 1]], dtype=torch.bfloat16)
    weight = torch.tensor([[43.25, -130], [0, 0]], dtype=torch.bfloat16)
    got = plain.skyrl_scores(hidden, torch.tensor([0]), weight=weight).logprobs
    return got, (hidden.double() @ weight.double().T).log_softmax(-1)[0, 0]


plain.confirm(experiment, ranks=1)
