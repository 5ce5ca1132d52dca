"""A NaN at a masked token reaches the loss."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1], [0, torch.nan]])
    teacher, whole_teacher = plain.split([[1, 0], [1, 0]])
    value = divergences.loss(student, teacher, mask=[True, False])
    return value, divergences.right(whole_student[:1], whole_teacher[:1])


plain.confirm(experiment)
