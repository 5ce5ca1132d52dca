"""The sum of the exponentials is rounded to 16 bits, so a small entropy or divergence is far off."""

import anything
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, -7]], torch.bfloat16)
    return anything.value(logits), anything.right(whole).bfloat16()


plain.confirm(experiment)
