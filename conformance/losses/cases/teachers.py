"""Helpers that shape a distillation teacher's ``[tokens, classes]`` logits: masks, ties and an unambiguous top k."""

import math

import numpy as np
import torch

from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import LOWEST, Array, RowSource
from conformance.losses.cases.tensors import TORCH_DTYPES

ALIKE = ("equal", "close")  # teachers derived from the student; any other kind is a key of patterns.ROWS
MASKS = ("teacher", "student")  # the side that is masked, if it is not both


def masked(case: Case, student: Array, teacher: Array) -> tuple[Array, Array]:
    """Return ``(student, teacher)`` logits in which the columns that are masked in ``student`` are masked in both.

    If ``problem.teacher.masked`` names one side, only that side is masked, and only in every second row, so that the
    other rows have a finite loss.
    """
    hidden, side = student <= LOWEST, case.problem.teacher.masked
    if side is None:
        return student, np.where(hidden, student, teacher)
    unmasked = np.where(hidden, teacher[::-1, ::-1], student)
    hidden[1::2] = False
    if side == "teacher":
        return unmasked, np.where(hidden, -math.inf, teacher)
    return np.where(hidden, -math.inf, unmasked), teacher


def favouring(row_source: RowSource, targets: str, rows: Array) -> Array:
    """Return the logits ``rows`` with some columns raised, so that the teacher's likeliest classes lie there.

    ``targets`` names the columns: "edges" (of the shards), "first_shard" or "last_shard". Other values raise none.
    """
    places = {
        "edges": row_source.edges,
        "first_shard": range(*row_source.shards[0]),
        "last_shard": range(*row_source.shards[-1]),
    }
    return rows + np.isin(np.arange(row_source.classes), places.get(targets, [])) * 5 * min(row_source.scale, 1e3)


def top(rows: Array, k: int) -> Array:
    """Return the ``[tokens, k]`` ids of each row's largest values, in descending order."""
    return np.argsort(-rows, axis=1, kind="stable")[:, :k]


def with_a_clear_top(case: Case, rows: Array, k: int) -> Array:
    """Return the logits ``rows`` with a gap between each row's top k and its other classes.

    Then no rounding or underflow, of the logits or their probabilities, changes which classes are the top k.
    """
    chosen = np.zeros(rows.shape, dtype=bool)
    np.put_along_axis(chosen, top(rows, k), True, axis=1)
    peak, temperature = rows.max(1, keepdims=True), float(case.problem.options.get("temperature", 1))
    depth = (4 if case.narrow_dtype == "fp16" else 30) * min(temperature, 1)
    eps = max(torch.finfo(TORCH_DTYPES[case.narrow_dtype or case.problem.dtype]).eps, torch.finfo(torch.float32).eps)
    margin = 4 * eps * (np.abs(peak) + (depth + math.log(rows.shape[1])) * max(temperature, 1))
    return np.where(rows <= LOWEST, rows, np.where(chosen, np.maximum(rows, peak - depth), rows - margin))


def sure_student(student: Array, teacher: Array) -> Array:
    """Return the ``student``'s logits with the teacher's likeliest class raised by 15 to 70, from row to row.

    The other classes then share a probability of about 1e-6 to 1e-30, which fp32 holds, but not as 1 minus the top k.
    """
    raised = student.copy()
    raised[np.arange(len(student)), teacher.argmax(1)] += np.linspace(70, 15, len(student))
    return raised


def tied(case: Case, student: Array, teacher: Array, k: int) -> tuple[Array, Array]:
    """Return ``(student, teacher)`` in which classes inside and outside the teacher's top k tie for the k-th place.

    The student's logits are equal at those classes too, so every way to break the tie gives the same loss, and the same
    gradient up to a permutation.
    """
    around, rows = top(teacher, k + 3)[:, max(k - 2, 0) :], np.arange(len(teacher))[:, None]
    teacher = with_a_clear_top(case, teacher, k - 2) if k > 2 else teacher
    student, teacher = student.copy(), with_a_clear_top(case, teacher, k + 3)
    teacher[rows, around], student[rows, around] = teacher[rows, around[:, :1]], student[rows, around[:, :1]]
    return student, teacher


def log_probs(rows: Array, temperature: float = 1.0) -> Array:
    """Return ``log_softmax(rows / temperature)``. Columns masked with the lowest finite value keep that value."""
    lowest = rows == LOWEST
    logs = (torch.from_numpy(np.where(lowest, -math.inf, rows)) / temperature).log_softmax(1).numpy()
    return np.where(lowest, LOWEST, logs)


def probs(case: Case, logs: Array) -> Array:
    """Convert log-probabilities to probabilities that stay positive in the teacher's dtype, except at masked classes.

    A probability that underflowed to 0 would break any loss that divides by it.
    """
    info = torch.finfo(TORCH_DTYPES[case.problem.dtypes.get("teacher", case.problem.dtype)])
    least = info.smallest_normal * (info.eps if info.dtype == "float16" else 1)
    return np.where(logs <= LOWEST, 0, np.maximum(np.exp(logs), least))
