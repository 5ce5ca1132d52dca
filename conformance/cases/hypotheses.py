"""Other readings of a case. If wrong numbers are right under one, the report names it as the likely cause."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from conformance.cases.case import Case
from conformance.cases.tensors import Inputs


@dataclass(frozen=True)
class FaultHypothesis:
    cause: str
    case: Case
    advice: str = ""
    factor: float = 1.0  # on the wrong values
    inputs: Callable[[Inputs], Inputs] | None = None


def other_conventions(
    case: Case, choices: Mapping[str, tuple[str, ...]], key: str, cause: str
) -> Iterator[FaultHypothesis]:
    """``cause`` may hold ``{}`` for the other value."""
    for other in (other for other in choices[key] if other != case.conventions[key]):
        advice = f"if that is meant, declare conventions={{{key!r}: {other!r}}}"
        yield FaultHypothesis(cause.format(other), replace(case, conventions={**case.conventions, key: other}), advice)
