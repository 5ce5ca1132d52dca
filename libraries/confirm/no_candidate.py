"""A target that is not among its token's candidates neither raises nor gives NaN."""

import heads
import plain
import torch


def experiment() -> tuple[object, object]:
    (logits, _), target, kept = plain.split([[0, 1, 2, 3]]), torch.tensor([[3]]), [0, 1]
    if plain.LIBRARY == "trl-chunked-support":
        value = heads.trl(logits, target, kept)[0]
    else:
        value = plain.skyrl_support(logits, target, kept).logprobs
    return "an error, or NaN" if value.isnan() else value, "an error, or NaN"


plain.confirm(experiment)
