"""Comparing one rank's tensor with its part of the expected one, element by element."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.inputs import TORCH_DTYPES
from conformance.cases.layouts import Region
from conformance.judge import tolerance
from conformance.judge.expectation import Expected


@dataclass(frozen=True)
class Comparison:
    name: str
    rank: int  # global
    group: int
    region: Region
    got: Tensor
    value: Tensor
    bound: Tensor
    shares: Tensor  # the error over the bound: right up to 1, and inf where no finite number says it

    @property
    def share(self) -> float:
        return float(self.shares.max()) if self.shares.numel() else 0.0

    @property
    def local_index(self) -> tuple[int, ...]:
        return tuple(int(i) for i in np.unravel_index(int(self.shares.argmax()), self.shares.shape))

    @property
    def index(self) -> tuple[int, ...]:
        """Of the worst element, in the whole tensor."""
        starts = [part.start or 0 for part in self.region] + [0] * self.shares.ndim
        return tuple(start + i for start, i in zip(starts, self.local_index, strict=False))


def compare(
    case: Case, name: str, rank: int, group: int, region: Region, got: Tensor, expected: Expected
) -> Comparison:
    """``got`` is shaped as the region, or is its least and greatest copy if the case has copies."""
    value, bound = expected.value[region], expected.bound[region]
    limit = math.inf
    is_gradient = name not in case.returns
    if case.narrow_dtype and (is_gradient or got.dtype == TORCH_DTYPES[case.narrow_dtype]):
        narrow = TORCH_DTYPES[case.narrow_dtype]
        bound = bound + expected.roundings * tolerance.narrow_unit(case) * value.abs() + tolerance.smallest(narrow)
        limit = torch.finfo(narrow).max
    got = got.double()
    error = (got - value).abs()
    shares = (error / bound).nan_to_num(math.inf, math.inf).masked_fill_(error == 0, 0)
    if not got.isfinite().all():
        right = same(got, value) | (got == value.sign() * math.inf) & (value.abs() + bound > limit)
        if expected.overflow is not None:
            right |= same(got, expected.overflow[region])
        shares.masked_fill_(right & ~got.isfinite(), 0)
    if expected.judged is not None:
        shares.masked_fill_(~expected.judged[region], 0)
    if case.copies > 1:
        shares, worst = shares.max(0, keepdim=True)
        got = got.gather(0, worst)
    return Comparison(name, rank, group, region, got, value, bound, shares)


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | a.isnan() & b.isnan()
