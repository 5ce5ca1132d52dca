"""A class that only one model masks makes the divergence NaN, where that model gives its term a weight of 0."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    reverse = plain.LIBRARY == "modelopt-reverse"
    student, whole_student = plain.split([[0, 1, 2, -torch.inf if reverse else 3]])
    teacher, whole_teacher = plain.split([[3, 1, 0, 2 if reverse else -torch.inf]])
    return divergences.loss(student * 1, teacher), divergences.right(whole_student, whole_teacher)


plain.confirm(experiment)
