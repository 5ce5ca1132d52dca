"""A second distribution: what a teacher's rows are like beside the student's, and how its top k stand out."""

import math

import numpy as np
import torch

from conformance.cases import patterns
from conformance.cases.case import Case
from conformance.cases.patterns import Array, RowSource
from conformance.cases.tensors import TORCH_DTYPES

LOWEST = float(np.finfo(np.float64).min)
ALIKE = ("equal", "close")  # to the student; any other kind is a pattern of rows
MASKS = ("teacher", "student")  # the side that is masked, if it is not both


def roundoff(case: Case) -> float:
    return max(torch.finfo(TORCH_DTYPES[case.narrow_dtype or case.problem.dtype]).eps, torch.finfo(torch.float32).eps)


def masked(case: Case, student: Array, teacher: Array) -> tuple[Array, Array]:
    """Both get the student's mask. If only one is to have it, that is in every other row, so the rest stay finite."""
    hidden, side = student <= LOWEST, case.problem.teacher.masked
    if side is None:
        return student, np.where(hidden, student, teacher)
    bare, hidden = np.where(hidden, teacher[::-1, ::-1], student), hidden & (np.arange(len(student)) % 2 == 0)[:, None]
    return (
        (bare, np.where(hidden, -math.inf, teacher))
        if side == "teacher"
        else (np.where(hidden, -math.inf, bare), teacher)
    )


def favouring(row_source: RowSource, targets: str, rows: Array) -> Array:
    """With its likeliest classes where the targets of that kind would be."""
    places = {
        "edges": row_source.edges,
        "first_shard": range(*row_source.shards[0]),
        "last_shard": range(*row_source.shards[-1]),
    }
    return rows + np.isin(np.arange(row_source.classes), places.get(targets, [])) * 5 * min(row_source.scale, 1e3)


def top(rows: Array, k: int) -> Array:
    return np.argsort(-rows, axis=1, kind="stable")[:, :k]


def with_a_clear_top(case: Case, rows: Array, k: int) -> Array:
    """So that no rounding or underflow, of the logits or their probabilities, changes which k are first."""
    chosen = np.zeros(rows.shape, dtype=bool)
    np.put_along_axis(chosen, top(rows, k), True, axis=1)
    peak, temperature = rows.max(1, keepdims=True), float(case.problem.options.get("temperature", 1))
    depth = (4 if case.narrow_dtype == "fp16" else 30) * min(temperature, 1)
    margin = 4 * roundoff(case) * (np.abs(peak) + (depth + math.log(rows.shape[1])) * max(temperature, 1))
    return np.where(rows <= LOWEST, rows, np.where(chosen, np.maximum(rows, peak - depth), rows - margin))


def tied(case: Case, student: Array, teacher: Array, k: int) -> tuple[Array, Array]:
    """The k-th value is shared by classes on either side of the cut.

    The student is level there too, so every choice gives the same loss, and the same gradient but for its order.
    """
    around, rows = top(teacher, k + 3)[:, max(k - 2, 0) :], np.arange(len(teacher))[:, None]
    teacher = with_a_clear_top(case, teacher, k - 2) if k > 2 else teacher
    student, teacher = student.copy(), with_a_clear_top(case, teacher, k + 3)
    teacher[rows, around], student[rows, around] = teacher[rows, around[:, :1]], student[rows, around[:, :1]]
    return student, teacher


def log_probs(rows: Array, temperature: float = 1.0) -> Array:
    """A column at the lowest finite value stays there."""
    lowest = rows == LOWEST
    logs = (torch.from_numpy(np.where(lowest, -math.inf, rows)) / temperature).log_softmax(1).numpy()
    return np.where(lowest, LOWEST, logs)


def probs(case: Case, logs: Array) -> Array:
    """Only a masked class gets 0, which no division by it could survive."""
    info = torch.finfo(TORCH_DTYPES[case.problem.dtypes.get("teacher", case.problem.dtype)])
    least = info.smallest_normal * (info.eps if info.dtype == "float16" else 1)
    return np.where(logs <= LOWEST, 0, np.maximum(np.exp(logs), least))


def kept(case: Case, row_source: RowSource) -> Array:
    ignored = case.problem.ignored
    return (
        ~patterns.ignored(ignored, row_source.rng, row_source.count)
        if ignored
        else np.ones(row_source.count, dtype=bool)
    )
