"""A NaN in the teacher makes the loss NaN but leaves the student's gradient finite."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1, 2, 3]])
    teacher, whole_teacher = plain.split([[3, 1, 0, torch.nan]])
    divergences.loss(student, teacher.detach()).backward()
    return student.grad, divergences.right_gradient(whole_student, whole_teacher)


plain.confirm(experiment)
