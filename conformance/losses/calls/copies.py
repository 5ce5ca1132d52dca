"""Very large test inputs, made by repeating a small one ``problem.copies`` times along the first token axis.

The ranks work at full size, while the reference is computed for one copy only. A *region* indexes a rank's part.
"""

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.layouts.base import Region, indices


def repeated(case: Case, whole: Tensor, region: Region) -> Tensor:
    """Return ``region`` of the tensor that repeating ``whole`` along axis 0 would give, without building all of it."""
    if case.problem.copies == 1:
        return whole[region]
    distinct, which = whole[:, *region[1:]], _distinct_rows(case, region)
    return distinct.expand(len(which), *distinct.shape[1:]) if len(distinct) == 1 else distinct[which]


def extremes(case: Case, part: Tensor) -> Tensor:
    """Reduce a rank's [rows, ...] tensor to its element-wise minimum and maximum over the copies.

    Returns [2, distinct rows, ...], or ``part`` itself if the problem has one copy. If both extremes are within the
    tolerance, so is every copy.
    """
    if case.problem.copies == 1:
        return part
    period = case.tokens[0]
    each = [part[first::period] for first in range(min(period, len(part)))]
    pairs = [torch.stack([copies.amin(0), copies.amax(0)]) for copies in each]
    return torch.stack(pairs, 1) if pairs else part.new_empty(2, *part.shape)


def region_of_extremes(case: Case, region: Region) -> Region:
    """Map a rank's region of the repeated tensor to the region of one copy that ``extremes`` returns values for."""
    return region if case.problem.copies == 1 else (_distinct_rows(case, region)[: case.tokens[0]], *region[1:])


def _distinct_rows(case: Case, region: Region) -> Tensor:
    return indices(region[0], case.tokens[0] * case.problem.copies) % case.tokens[0]
