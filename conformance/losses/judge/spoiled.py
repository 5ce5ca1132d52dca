"""The rule that a loss must not hide a NaN or an infinity that the reference has. See also ``Expected.relaxed``."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.engine.finding import Finding, failed
from conformance.losses.cases.tensors import Axis, Spec
from conformance.losses.judge import describe
from conformance.losses.judge.compare import Comparison
from conformance.losses.judge.evidence import Evidence


def swallowed(evidence: Evidence, comparisons: Sequence[Comparison], variant: int) -> Finding | None:
    """Return a failure if a token's row of some tensor is finite on every rank but not in the reference; else None."""
    for (group, spec), parts in itertools.groupby(comparisons, lambda part: (part.group, part.spec)):
        if not is_judged_by_rows(spec):
            continue
        whole, kept = evidence.expected(group, variant)[spec.name].value, evidence.inputs(group, variant).kept
        shows = torch.zeros_like(whole, dtype=torch.bool)
        for part in parts:
            shows[part.region] |= ~part.got.isfinite()
        missing = spoiled_rows(spec, whole, kept) & ~_by_row(spec, shows)
        if missing.any():
            token = tuple(int(i) for i in np.unravel_index(int(missing.byte().argmax()), missing.shape))
            what = f"the {spec.label}{describe.place(evidence.case, spec, token)}"
            message = f"{what} is finite on every rank, where PyTorch's is not: a loss scaler would not see it"
            return failed(f"a NaN or an infinity is swallowed in the {spec.label}", message, "unguarded")
    return None


def is_judged_by_rows(spec: Spec) -> bool:
    """Return whether a NaN may show anywhere in its token's row, as in a gradient, and not just at the same element."""
    return not spec.returned or Axis.CLASSES in spec.axes


def spoiled_rows(spec: Spec, whole: Tensor, kept: Tensor) -> Tensor:
    """Return a mask of the rows that must show a NaN or an infinity, as those of the reference ``whole`` do.

    A tensor with no token axes counts as one row. Only the ``kept`` tokens' gradients count, since a loss may skip the
    others, and so never multiply their 0 by a NaN.
    """
    rows = _by_row(spec, ~whole.isfinite())
    return rows if spec.returned else rows & (kept if spec.has_tokens else kept.any())


def _by_row(spec: Spec, mask: Tensor) -> Tensor:
    return mask.any(-1) if spec.has_tokens else mask.any()
