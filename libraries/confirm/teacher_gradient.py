"""A teacher that requires a gradient gets one."""

import divergences
import plain


def experiment() -> tuple[object, object]:
    student, _ = plain.split([[0, 1, 2, 3]])
    teacher, _ = plain.split([[3, 1, 0, 2]])
    divergences.loss(student * 1, teacher).backward()
    return teacher.grad, None


plain.confirm(experiment)
