"""A class that both models mask makes the divergence NaN."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1, 2, -torch.inf]])
    teacher, whole_teacher = plain.split([[3, 1, 0, -torch.inf]])
    return divergences.loss(student * 1, teacher), divergences.right(whole_student, whole_teacher)


plain.confirm(experiment)
