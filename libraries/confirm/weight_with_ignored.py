"""Backward raises when class weights meet an ignored token."""

import plain
import torch


def experiment() -> tuple[object, object]:
    logits, _ = plain.split([[0, 1], [2, 0]])
    try:
        plain.loss(logits, [0, -100], weight=torch.ones(2)).backward()
    except RuntimeError as error:
        return f"RuntimeError: {error}", "a gradient"
    return "a gradient", "a gradient"


plain.confirm(experiment)
