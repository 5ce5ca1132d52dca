"""Unit roundoffs and underflow thresholds of the dtypes in a case."""

import torch

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import TORCH_DTYPES

FP32_UNIT = 2.0**-24
# 256 roundoffs, not one: the reference is itself fp64, so its own sums' error must fit in the tolerance too.
FP64_UNIT = 2.0**-45


def unit(case: Case) -> float:
    """Return the unit roundoff ``u`` allowed for a correct loss's arithmetic: fp32's, unless the input is fp64."""
    return FP64_UNIT if case.problem.dtype == "fp64" else FP32_UNIT


def narrow_unit(case: Case) -> float:
    """Return the unit roundoff of the 16-bit dtype to which a correct loss may round in this case, or 0 if none."""
    return torch.finfo(TORCH_DTYPES[case.narrow_dtype]).eps / 2 if case.narrow_dtype else 0.0


def softmax_unit(case: Case) -> float:
    """Return the roundoff of each op of a 16-bit softmax, which is allowed only in rating a failure, and else 0."""
    return narrow_unit(case) if case.narrow_softmax else 0.0


def smallest(case: Case) -> float:
    """Return the smallest subnormal of the case's 16-bit dtype, or else of the problem's dtype."""
    info = torch.finfo(TORCH_DTYPES[case.narrow_dtype or case.problem.dtype])
    return info.smallest_normal * info.eps


def flushed(case: Case) -> float:
    """Return the smallest normal number of the accumulation dtype. A fast exponential gives 0 below it."""
    if case.narrow_softmax:
        return max(smallest(case), torch.finfo(torch.float32).smallest_normal)
    return torch.finfo(torch.float64 if case.problem.dtype == "fp64" else torch.float32).smallest_normal


def product_unit(case: Case, terms: int) -> float:
    """Return the error of a dot product of length ``terms``, relative to the sum of the terms' magnitudes."""
    # The worst case, which a matrix product does reach: terms that are all alike round the same way each time.
    return unit(case) * max(4, terms)


def autocasts(case: Case) -> bool:
    """Return whether some input is wider than the 16-bit dtype in use, and so may be rounded to that dtype."""
    return case.narrow_dtype is not None and {case.problem.dtype, *case.problem.dtypes.values()} != {case.narrow_dtype}
