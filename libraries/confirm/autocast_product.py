"""Under autocast, the sum over the classes is a bf16 product, though the logits are fp32."""

import divergences
import plain
import torch


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1, 2, 3]])
    teacher, whole_teacher = plain.split([[3, 1, 0, 1]])
    with torch.autocast("cpu", torch.bfloat16):
        value = divergences.loss(student, teacher)
    return value, divergences.right(whole_student, whole_teacher)


plain.confirm(experiment)
