"""Roundoffs."""

import torch

from conformance.cases.case import Case
from conformance.cases.tensors import TORCH_DTYPES

FP32_UNIT = 2.0**-24
# 256 roundoffs, not one: the reference is itself fp64, so its own sums' error must fit in the tolerance too.
FP64_UNIT = 2.0**-45


def unit(case: Case) -> float:
    return FP64_UNIT if case.problem.dtype == "fp64" else FP32_UNIT


def narrow_unit(case: Case) -> float:
    """The roundoff of the 16-bit dtype that a correct loss may round to here, or 0."""
    return torch.finfo(TORCH_DTYPES[case.narrow_dtype]).eps / 2 if case.narrow_dtype else 0.0


def smallest(case: Case) -> float:
    """The least subnormal of the narrowest dtype in use."""
    info = torch.finfo(TORCH_DTYPES[case.narrow_dtype or case.problem.dtype])
    return info.smallest_normal * info.eps


def flushed(case: Case) -> float:
    """Below this, a fast exponential gives 0."""
    return torch.finfo(torch.float64 if case.problem.dtype == "fp64" else torch.float32).smallest_normal


def product_unit(case: Case, terms: int) -> float:
    """The error of a sum of this many products, relative to the sum of their magnitudes."""
    # The worst case, which a matrix product does reach: terms that are all alike round the same way each time.
    return unit(case) * max(4, terms)


def autocasts(case: Case) -> bool:
    """Whether some input is wider than the 16-bit dtype in use, and so may be rounded to it."""
    return case.narrow_dtype is not None and {case.problem.dtype, *case.problem.dtypes.values()} != {case.narrow_dtype}
