"""Fault hypotheses: guesses at what a failing loss computes instead of the right result.

If the loss's output matches the reference under a hypothesis, the report names that hypothesis as the likely cause.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs


@dataclass(frozen=True)
class FaultHypothesis:
    """One possible fault, expressed as a change to the case, to the inputs or to the scale of the output."""

    cause: str
    case: Case
    advice: str = ""
    factor: float = 1.0  # multiplying the wrong values by this undoes the fault
    inputs: Callable[[Inputs], Inputs] | None = None  # changes the inputs that the reference gets
    fact: str = ""  # the cause with this case's numbers, if it has any
    is_vague: bool = False  # whether it only describes the error, and so yields to any other cause


def other_conventions(
    case: Case, choices: Mapping[str, tuple[str, ...]], key: str, cause: str
) -> Iterator[FaultHypothesis]:
    """Yield a hypothesis for each value in ``choices[key]`` but the one that the loss declares in ``conventions[key]``.

    A ``{}`` in ``cause`` is replaced by that value.
    """
    for other in (other for other in choices[key] if other != case.conventions[key]):
        advice = f"if that is meant, declare conventions={{{key!r}: {other!r}}}"
        yield FaultHypothesis(cause.format(other), replace(case, conventions={**case.conventions, key: other}), advice)
