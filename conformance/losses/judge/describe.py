"""Describing a numeric failure: its worst element, and where the wrong elements lie."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.engine.failures import wrong_value
from conformance.engine.finding import Finding
from conformance.losses import layouts
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import PER_LOGIT, PER_TOKEN, Axis, Inputs, Spec
from conformance.losses.judge import grading
from conformance.losses.judge.compare import Comparison
from conformance.losses.judge.evidence import Evidence

MAP_ROWS, MAP_COLUMNS = 48, 96


def verdict(evidence: Evidence, comparisons: Sequence[Comparison], variant: int) -> Finding:
    """Pass if every comparison is within the tolerance, and otherwise fail with a description of the worst element."""
    worst = max(comparisons, key=lambda comparison: comparison.share)
    if worst.share <= 1:
        return Finding("passed", share=worst.share)
    case, at = evidence.case, worst.local_index
    got, value, tolerance = (float(tensor[at]) for tensor in (worst.got, worst.value, worst.tolerance))
    record = {"tensor": worst.spec.name, "rank": worst.rank, "index": list(worst.index)}
    record |= {"got": got, "expected": value, "bound": tolerance}
    element = f"{worst.spec.label}{place(case, worst.spec, worst.index)}"
    finding = replace(wrong_value(worst.spec.label, element, worst.share, record), kinds=grading.kinds(comparisons))
    wrong = torch.zeros_like(evidence.expected(worst.group, variant)[worst.spec.name].value, dtype=torch.bool)
    for part in comparisons:
        if (part.spec, part.group) == (worst.spec, worst.group):
            wrong[part.region] |= part.shares > 1
    if wrong.numel() <= 1:
        return finding
    pattern = _pattern(case, worst.spec, wrong, evidence.inputs(worst.group, variant))
    finding = finding.with_line(f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong{pattern}")
    return replace(finding, worst=record | {"map": _map(case, worst.spec, wrong)})


def place(case: Case, spec: Spec, index: tuple[int, ...]) -> str:
    """Describe an index of an unsharded tensor, as in " at token (3, 2), class 7". A scalar's index gives ""."""
    if not index:
        return ""
    token = index[: len(case.tokens)] if spec.has_tokens else ()
    words = [f"token ({', '.join(map(str, token))})"] if token else []
    for axis, at in zip(spec.axes[spec.has_tokens :], index[len(token) :], strict=False):
        words.append(f"class {at}" if axis is Axis.CLASSES else f"{spec.last_axis} {at}")
        if spec.axes == PER_LOGIT:
            words += filter(None, [_column(case, at)])
    return " at " + ", ".join(words)


def _column(case: Case, column: int) -> str | None:
    if column >= case.partition.classes:
        return "which is padding"
    if not _class_edges(case):
        return None
    if column in case.partition.class_edges:
        return "the first column of its shard"
    return "the last column of its shard" if column + 1 in case.partition.class_edges else None


def _class_edges(case: Case) -> list[int]:
    """Return the columns at which one rank's classes end and the next rank's begin."""
    return case.partition.class_edges[1:-1] if layouts.of(case).splits_classes else []


def _map(case: Case, spec: Spec, wrong: Tensor) -> dict[str, Any]:
    """Build the report's small picture of the wrong elements: each row's bits in hex, and shard edges as fractions."""
    classes = [edge / case.partition.columns for edge in _class_edges(case)]
    split = [[edge / sum(sizes) for edge in itertools.accumulate(sizes[:-1])] for sizes in case.partition.token_sizes]
    down, across, *_ = *split, list[float](), list[float]()
    if not spec.has_tokens:
        axes, grid, down, across = "features down, classes across", wrong.reshape(len(wrong), -1).T, [], classes
    elif spec.axes == PER_TOKEN:
        axes, grid = "the first token axis down, the others across", wrong.reshape(len(wrong), -1)
    else:
        kind, across = ("classes", classes) if spec.axes == PER_LOGIT else (f"{spec.last_axis}s", [])
        axes, grid = f"tokens down, {kind} across", wrong.reshape(-1, wrong.shape[-1])
    size = (min(len(grid), MAP_ROWS), min(grid.shape[1], MAP_COLUMNS))
    pooled = torch.nn.functional.adaptive_max_pool2d(grid[None].float(), size)[0].int().tolist()
    rows = [f"{int(''.join(map(str, row)), 2):x}" for row in pooled]
    return {"axes": axes, "rows": rows, "columns": size[1], "row_edges": down, "column_edges": across}


def _pattern(case: Case, spec: Spec, wrong: Tensor, inputs: Inputs) -> str:
    """Describe what the ``wrong`` elements have in common, as in ", all at ignored tokens", or return ""."""
    if wrong.all() or not spec.has_tokens:
        return ""
    tokens = wrong.reshape(inputs.kept.numel(), -1)
    hit = tokens.any(1)
    if not inputs.kept.reshape(-1)[hit].any():
        return ", all at ignored tokens"
    if inputs.ids is None:
        return ""
    ids, edges = inputs.ids.reshape(-1), torch.tensor(case.partition.class_edges)
    for offset, which in ((0, "first"), (1, "last")):
        if hit.sum() > 1 and case.problem.width > 1 and torch.isin(ids[hit] + offset, edges).all():
            return f", all at tokens whose target is a shard's {which} column"
    if spec.axes == PER_LOGIT:
        rows, columns = tokens.nonzero().unbind(1)
        if (columns == ids[rows]).all():
            return ", all at the target's column"
        if (columns >= case.partition.classes).all():
            return ", all in the padding"
    return ""
