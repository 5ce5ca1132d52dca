"""The ``logged`` check: the numbers that a pattern matches in the two commands' outputs."""

import math
import re
from dataclasses import replace
from decimal import Decimal, InvalidOperation

from conformance.engine.finding import Finding, failed
from conformance.training.judge import Undecided, gaps
from conformance.training.judge.noise import LOOSEST, Noise


def logged(pattern: re.Pattern[str], output: str, right_output: str, noise: Noise, is_shorter: bool) -> Finding:
    """Each number is the reference's, within the tolerance and one unit of its last printed digit.

    ``is_shorter`` says that the candidate was ended at an earlier step than the reference.
    """
    ours, theirs = numbers(pattern, output, "candidate"), numbers(pattern, right_output, "reference")
    theirs = theirs[: len(ours)] if is_shorter else theirs
    what = f"--logged {pattern.pattern}"
    if len(ours) != len(theirs):
        raise Undecided(
            f"{what} matches {len(theirs)} number(s) in the reference's output and {len(ours)} in the candidate's, so "
            "they cannot be paired. Match only what one rank prints, and once for each step or evaluation"
        )
    change = _relative_change(pattern, noise)
    if noise.allowed(change) > LOOSEST:
        raise Undecided(
            f"the numbers of {what} change by up to {change:.0%} between two runs, which is too much to judge"
        )
    shares = []
    for got, right, unit in zip(ours, theirs, _units(ours, theirs), strict=True):
        error = abs(float(got - right)) if got.is_finite() else math.inf
        shares.append(error / (noise.allowed(change * _size(right), _size(right) / 8) + unit))
    wrong = [index for index, share in enumerate(shares) if share > 1]
    if not wrong:
        return Finding("passed", share=max(shares))
    first = wrong[0]
    message = (
        f"match {first + 1} of {pattern.pattern} is {ours[first]}, and the reference's is {theirs[first]} "
        f"({shares[first]:.2g} x the tolerance)\n{len(wrong)} of {len(shares)} numbers are wrong"
    )
    finding = failed(f"a logged number differs: {pattern.pattern}", message, kind="value")
    return replace(finding, share=max(shares))


def numbers(pattern: re.Pattern[str], output: str, who: str) -> list[Decimal]:
    """Return the numbers that ``pattern`` matches. Raises ``Undecided`` if there are none, or one is unfit."""
    found = []
    for text in pattern.findall(output):
        try:
            found.append(Decimal(text))
        except InvalidOperation:
            raise Undecided(
                f"--logged {pattern.pattern} matches {text!r} in the {who}'s output: that is no number"
            ) from None
    if not found:
        raise Undecided(f"--logged {pattern.pattern} matches nothing in the {who}'s output")
    if who == "reference" and not all(number.is_finite() for number in found):
        raise Undecided(f"--logged {pattern.pattern} matches a NaN or an infinity in the reference's output")
    return found


def _relative_change(pattern: re.Pattern[str], noise: Noise) -> float:
    """Return the largest relative change that rounding makes in a number, beyond that of its last digit."""
    exact, rounded = (numbers(pattern, output, "reference") for output in noise.outputs)
    if len(exact) != len(rounded):
        raise Undecided(
            f"--logged {pattern.pattern} matches {len(exact)} number(s) in one run, and {len(rounded)} in a repeat"
        )
    pairs = zip(exact, rounded, _units(exact, rounded), strict=True)
    return max(gaps.ratio(max(abs(float(a - b)) - unit, 0), max(_size(a), _size(b))) for a, b, unit in pairs)


def _size(number: Decimal) -> float:
    return abs(float(number))


def _units(first: list[Decimal], second: list[Decimal]) -> list[float]:
    """Return by how much printing may part each pair: half a unit of each last digit, and a hair more."""
    return [0.5000001 * (ours + theirs) for ours, theirs in zip(_last_digits(first), _last_digits(second), strict=True)]


def _last_digits(printed: list[Decimal]) -> list[float]:
    """Return the unit of each number's last digit. Its neighbours show how many trailing zeros were left out."""
    finite = [number.as_tuple() for number in printed if number.is_finite()]
    finest = min((int(one.exponent) for one in finite), default=0)
    digits = max((len(one.digits) for one in finite), default=1)
    return [10.0 ** max(finest, number.adjusted() - digits + 1) for number in printed]
