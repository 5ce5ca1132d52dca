"""A masked token at which the teacher has only -inf makes that token's gradient NaN, and may do so to the loss."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1], [0, 1]])
    teacher, whole_teacher = plain.split([[1, 0], [-torch.inf, -torch.inf]])
    value = divergences.loss(student, teacher, mask=[True, False])
    value.backward()
    right = divergences.right(whole_student[:1], whole_teacher[:1])
    return torch.stack([value, student.grad[0, 1, 0]]), torch.stack([right, torch.zeros_like(right)])


plain.confirm(experiment)
