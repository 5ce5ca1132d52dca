"""That a NaN or an infinity in a gradient is not swallowed. ``Expected.relaxed`` has the rest of the rule."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.tensors import Axis
from conformance.judge import describe
from conformance.judge.compare import Comparison
from conformance.judge.finding import Finding, failed


def swallowed(case: Case, whole: Tensor, comparisons: Sequence[Comparison]) -> Finding | None:
    """Of the ranks' parts of one tensor, whose right value is ``whole``."""
    spec = comparisons[0].spec
    if spec.returned and Axis.CLASSES not in spec.axes:
        return None  # which is judged element by element
    shows = torch.zeros_like(whole, dtype=torch.bool)
    for part in comparisons:
        shows[part.region] |= ~part.got.isfinite()
    must, does = (each.any(-1) if spec.has_tokens else each.any() for each in (~whole.isfinite(), shows))
    if not (missing := must & ~does).any():
        return None
    token = tuple(int(i) for i in np.unravel_index(int(missing.byte().argmax()), missing.shape))
    words = f"the {spec.label}{describe.place(case, spec, token)} is finite on every rank, where PyTorch's is not"
    return failed(f"a NaN or an infinity is swallowed in the {spec.label}", f"{words}: a loss scaler would not see it")
