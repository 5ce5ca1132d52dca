"""The severity of wrong values. They are ``imprecise`` only if a 16-bit softmax explains them, however small."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from conformance.core import severities
from conformance.core.severities import Severity
from conformance.losses.judge.compare import Comparison
from conformance.losses.judge.evidence import Evidence, TensorsByRank


def of_values(evidence: Evidence, held: TensorsByRank, comparisons: Sequence[Comparison], variant: int) -> Severity:
    """Return how grave a numeric failure is: the gravest severity of any element that is outside its tolerance.

    ``comparisons`` compare the ranks' tensors ``held`` with the reference. A gradient for an input that must get none,
    such as a teacher, is a "side_effect". A finite value that hides a non-finite input is "unguarded". Other errors are
    "imprecise" if a 16-bit softmax would account for them, and otherwise "wrong".
    """
    found = set[Severity]()
    numeric = [_numerically_wrong(evidence, part).any() for part in comparisons]
    for part in comparisons:
        if part.share > 1 and part.spec.constant:
            found.add("side_effect")  # the teacher gets a gradient
        elif ((part.shares > 1) & _hides_non_finite(evidence, part)).any():
            found.add("unguarded")
    if any(numeric):
        lenient = evidence.with_a_narrow_softmax.compare(held, variant) if evidence.case.narrow_dtype else None
        fits = lenient is not None and not any(_numerically_wrong(evidence, part).any() for part in lenient)
        found.add("imprecise" if fits else "wrong")
    return min(found, key=severities.order, default="wrong")


def kinds(comparisons: Iterable[Comparison]) -> tuple[str, ...]:
    """Classify the elements that are outside their tolerance.

    The result has "value" if any of them is finite, and "non_finite" if any is NaN or infinite.
    """
    finite = {bool(each) for part in comparisons for each in part.got[part.shares > 1].isfinite().unique()}
    return tuple(kind for kind, is_finite in (("value", True), ("non_finite", False)) if is_finite in finite)


def _hides_non_finite(evidence: Evidence, part: Comparison) -> Tensor:
    """Return a mask of the elements that are finite, although a non-finite input makes the reference's not."""
    return part.got.isfinite() & ~part.value.isfinite() & (evidence.case.problem.non_finite is not None)


def _numerically_wrong(evidence: Evidence, part: Comparison) -> Tensor:
    """Return a mask of the elements outside their tolerance, but for hidden NaNs and a teacher's stray gradient."""
    return (part.shares > 1) & ~_hides_non_finite(evidence, part) & (not part.spec.constant)
