"""The rule that a loss must not hide a NaN or an infinity that the reference has. See also ``Expected.relaxed``."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.tensors import Axis
from conformance.judge import describe
from conformance.judge.compare import Comparison
from conformance.judge.finding import Finding, failed


def swallowed(case: Case, whole: Tensor, kept: Tensor, comparisons: Sequence[Comparison]) -> Finding | None:
    """Return a failure if a token's row is finite on every rank but not in the reference ``whole``; else None.

    ``comparisons`` are the ranks' parts of that one tensor. A tensor with no token axes counts as one row. Only
    the ``kept`` tokens' gradients count, since a loss may skip the others, and so never multiply their 0 by a NaN.
    """
    spec = comparisons[0].spec
    if spec.returned and Axis.CLASSES not in spec.axes:
        return None  # such a result is judged element by element instead
    shows = torch.zeros_like(whole, dtype=torch.bool)
    for part in comparisons:
        shows[part.region] |= ~part.got.isfinite()
    must, does = (each.any(-1) if spec.has_tokens else each.any() for each in (~whole.isfinite(), shows))
    must = must if spec.returned else must & (kept if spec.has_tokens else kept.any())
    if not (missing := must & ~does).any():
        return None
    token = tuple(int(i) for i in np.unravel_index(int(missing.byte().argmax()), missing.shape))
    words = f"the {spec.label}{describe.place(case, spec, token)} is finite on every rank, where PyTorch's is not"
    return failed(
        f"a NaN or an infinity is swallowed in the {spec.label}",
        f"{words}: a loss scaler would not see it",
        "unguarded",
    )
