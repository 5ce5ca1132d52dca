"""The severity of wrong values. ``imprecise`` is earned by a second tolerance, never by the size of the error."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from conformance.core import severities
from conformance.core.severities import Severity
from conformance.judge.compare import Comparison
from conformance.judge.evidence import Evidence, TensorsByRank


def of_values(evidence: Evidence, held: TensorsByRank, comparisons: Sequence[Comparison], variant: int) -> Severity:
    """Return the gravest severity among the wrong elements of ``comparisons``, which are those of ``held``."""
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
    """Return which kinds of wrong element there are: "value" for finite ones, and "non_finite" for the others."""
    finite = {bool(each) for part in comparisons for each in part.got[part.shares > 1].isfinite().unique()}
    return tuple(kind for kind, is_finite in (("value", True), ("non_finite", False)) if is_finite in finite)


def strictly(evidence: Evidence) -> Evidence:
    """Return the evidence as ``--strict`` would judge it."""
    return replace(evidence, judging=replace(evidence.judging, strict=True))


def _hides_non_finite(evidence: Evidence, part: Comparison) -> Tensor:
    """Return a mask of the elements that are finite, although a non-finite input makes the reference's not."""
    return part.got.isfinite() & ~part.value.isfinite() & (evidence.case.problem.non_finite is not None)


def _numerically_wrong(evidence: Evidence, part: Comparison) -> Tensor:
    return (part.shares > 1) & ~_hides_non_finite(evidence, part) & (not part.spec.constant)
