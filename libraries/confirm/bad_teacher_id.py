"""A teacher's class id out of range gives a finite loss."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, _ = plain.split([[0, 1, 2, 3]])
    value = divergences.from_top_k(student * 1, torch.zeros(1, 1, 1), torch.tensor([[[4]]]))
    return value if value.isfinite() else "an error, or NaN", "an error, or NaN"


plain.confirm(experiment)
