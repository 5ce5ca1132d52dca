"""Problems whose first token axis is repeated: the ranks work at full size, and the reference on one copy."""

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.layouts.base import Region, indices


def repeated(case: Case, whole: Tensor, region: Region) -> Tensor:
    """A region of the repeated tensor, of which ``whole`` is one copy."""
    if case.problem.copies == 1:
        return whole[region]
    distinct, which = whole[:, *region[1:]], _distinct_rows(case, region)
    return distinct.expand(len(which), *distinct.shape[1:]) if len(distinct) == 1 else distinct[which]


def extremes(case: Case, part: Tensor) -> Tensor:
    """The least and the greatest copy, stacked: all copies are right if those are."""
    if case.problem.copies == 1:
        return part
    period = case.tokens[0]
    each = [part[first::period] for first in range(min(period, len(part)))]
    pairs = [torch.stack([copies.amin(0), copies.amax(0)]) for copies in each]
    return torch.stack(pairs, 1) if pairs else part.new_empty(2, *part.shape)


def region_of_extremes(case: Case, region: Region) -> Region:
    """What they cover of one copy."""
    return region if case.problem.copies == 1 else (_distinct_rows(case, region)[: case.tokens[0]], *region[1:])


def _distinct_rows(case: Case, region: Region) -> Tensor:
    return indices(region[0], case.tokens[0] * case.problem.copies) % case.tokens[0]
