"""Comparing a rank's tensor with its part of the expected one, element by element."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import TORCH_DTYPES, Spec
from conformance.losses.layouts.base import Region
from conformance.losses.tolerances import rounding
from conformance.losses.tolerances.expected import Expected


@dataclass(frozen=True)
class Comparison:
    """One rank's tensor ``got``, the reference ``value`` and the ``tolerance``, all in the shape of ``region``."""

    spec: Spec
    rank: int  # global
    group: int
    region: Region
    got: Tensor
    value: Tensor
    tolerance: Tensor
    shares: Tensor  # |got - value| / tolerance: at most 1 where right; inf for a wrong NaN or infinity

    @property
    def share(self) -> float:
        """The largest ratio of error to tolerance. The comparison passes if this is at most 1."""
        return float(self.shares.max()) if self.shares.numel() else 0.0

    @property
    def local_index(self) -> tuple[int, ...]:
        """The index of the worst element within this rank's tensor."""
        return tuple(int(i) for i in np.unravel_index(int(self.shares.argmax()), self.shares.shape))

    @property
    def index(self) -> tuple[int, ...]:
        """The index of the worst element within the unsharded tensor."""
        pairs = zip(self.region, self.local_index, strict=True)
        return tuple(int(part[i]) if isinstance(part, Tensor) else (part.start or 0) + i for part, i in pairs)


def compare(
    case: Case, spec: Spec, rank: int, group: int, region: Region, terms: list[Tensor], expected: Expected
) -> Comparison:
    """Compare the sum of ``terms``, one tensor for each contributing rank, with ``expected.value[region]``.

    Each term has the shape of that region. But if the case repeats its tokens (``Problem.copies > 1``), a term with
    token axes has a further leading axis of 2: its minimum and maximum over the repeats.
    """
    value, tolerance = expected.value[region], expected.tolerance[region]
    got, limit = sum((term.double() for term in terms[1:]), terms[0].double()), math.inf
    if expected.accepted is not None:
        accepted = expected.accepted[region]
        is_accepted = (accepted & (torch.arange(accepted.shape[-1]) == got[..., None])).any(-1)
        value = got.where(is_accepted, value)
    if case.narrow_dtype and (not spec.returned or terms[0].dtype == TORCH_DTYPES[case.narrow_dtype]):
        # Each term of a result is rounded at its own magnitude. The tolerances of gradients already include that.
        size = (
            sum(term.double().abs().nan_to_num(0, 0) for term in terms)
            if spec.returned and len(terms) > 1
            else value.abs()
        )
        tolerance = tolerance + expected.roundings * rounding.narrow_unit(case) * size + rounding.smallest(case)
        limit = torch.finfo(TORCH_DTYPES[case.narrow_dtype]).max
    error = (got - value).abs()
    shares = (error / tolerance).nan_to_num(math.inf, math.inf).masked_fill_(error == 0, 0)
    if spec.integer:  # a class id is right or wrong, not near
        shares.masked_fill_(shares > 0, math.inf)
    if not got.isfinite().all():
        # An infinity is right if the tolerance admits a number of its sign that the dtype cannot hold.
        right = same(got, value) | got.isinf() & (got.sign() * value + tolerance > limit)
        if expected.overflow is not None:
            right |= same(got, expected.overflow[region])
        if expected.lenient is not None:
            right |= expected.lenient[region]
        shares.masked_fill_(right & ~got.isfinite(), 0)
    if expected.judged is not None:
        shares.masked_fill_(~expected.judged[region], 0)
    if got.ndim > value.ndim:
        shares, worst = shares.max(0)
        got, tolerance = (each.expand(got.shape).gather(0, worst[None])[0] for each in (got, tolerance))
    return Comparison(spec, rank, group, region, got, value, tolerance, shares)


def same(a: Tensor, b: Tensor) -> Tensor:
    """Return element-wise equality, with NaN equal to NaN."""
    return (a == b) | a.isnan() & b.isnan()
