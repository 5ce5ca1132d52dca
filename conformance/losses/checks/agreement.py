"""The ``agreement`` check: ranks that return the same part of a result hold exactly the same numbers."""

import math

import numpy as np

from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses import layouts
from conformance.losses.checks.base import Check
from conformance.losses.judge import describe
from conformance.losses.judge.compare import same
from conformance.losses.judge.evidence import Evidence, TensorsByRank


class Agreement(Check):
    name, edition = "agreement", 1

    def judge(self, evidence: Evidence) -> Finding | None:
        held = [results for calls in evidence.plain_calls.values() if (results := evidence.results(calls))]
        return next(filter(None, (disagreement(evidence, results) for results in held)), PASSED) if held else None


def disagreement(evidence: Evidence, results: TensorsByRank) -> Finding | None:
    """Return a failure for the first two ranks that should hold the same values and do not, or None."""
    case = evidence.case
    for members in case.grouping.members:
        for spec in (evidence.specs[name] for name in case.returns):
            sets = layouts.of(case).replicas(case, spec)
            for first, rank in ((members[ranks[0]], members[other]) for ranks in sets for other in ranks[1:]):
                a, b = results[first][spec.name].double(), results[rank][spec.name].double()
                if not (equal := same(a, b)).all():
                    gaps = (a - b).abs().nan_to_num(math.inf).masked_fill(equal, 0)
                    at = tuple(int(i) for i in np.unravel_index(int(gaps.argmax()), gaps.shape))
                    return failed(
                        f"the ranks hold different values of the {spec.name}",
                        f"{spec.name}{describe.place(case, spec, at)}: {float(a[at])!r} on rank {first}, "
                        f"{float(b[at])!r} on rank {rank}\n"
                        f"{int((~equal).sum()):,} of {equal.numel():,} elements differ",
                    )
    return None
