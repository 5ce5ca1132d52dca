"""Each rank takes its own top k, so the loss depends on the number of ranks."""

import divergences
import plain


def experiment() -> tuple[object, object]:
    student, whole_student = plain.split([[0, 1, 2, 3]])
    teacher, whole_teacher = plain.split([[3, 1, 0, 2]])
    top = whole_teacher[0].topk(2).indices
    return divergences.loss(student, teacher, k=2), divergences.right(whole_student[:, top], whole_teacher[:, top])


plain.confirm(experiment)
