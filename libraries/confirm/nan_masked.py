"""At a masked token, a NaN in either model, or a student with only -inf, reaches the loss."""

import divergences
import plain
import torch

MASKED_ROWS = [([0, torch.nan], [1, 0]), ([0, 1], [1, torch.nan]), ([-torch.inf, -torch.inf], [1, 0])]


def experiment() -> tuple[object, object]:
    values = []
    for student_row, teacher_row in MASKED_ROWS:
        student, whole_student = plain.split([[0, 1], student_row])
        teacher, whole_teacher = plain.split([[1, 0], teacher_row])
        values.append(divergences.loss(student, teacher, mask=[True, False]))
    return torch.stack(values), divergences.right(whole_student[:1], whole_teacher[:1]).expand(len(values))


plain.confirm(experiment)
