"""The causes of a wrong gradient that only the oracle can prove: a wrong count, a wrong shift, and the like."""

import math
from collections.abc import Iterator

from conformance.report.model import Explanation
from conformance.training.declared import batches
from conformance.training.declared.batches import IGNORED, Recipe
from conformance.training.declared.evidence import FirstGradient
from conformance.training.declared.hypotheses import Fault
from conformance.training.declared.runs import Runs
from conformance.training.judge import gaps


def known_fault(runs: Runs, evidence: FirstGradient) -> Explanation | None:
    """Return the known fault that would give the step's gradient, unless another would too."""
    if not math.isfinite(evidence.whole.error()):
        return None
    if not evidence.is_off_by_a_factor:
        return _predicted(runs, evidence)
    counts_tokens = runs.trainer.reference == "next_token" and runs.trainer.batch is None
    return _wrong_divisor(runs.recipe, evidence) if counts_tokens else None


def _wrong_divisor(recipe: Recipe, evidence: FirstGradient) -> Explanation | None:
    factor = evidence.whole.factor
    divisors = {words for value, words in _divisors(recipe) if _is_close(factor, value, evidence)}
    if len(divisors) != 1 or any(_is_close(factor, value, evidence) for value, _ in _averages(evidence)):
        return None
    (words,) = divisors
    return Explanation(
        f"the sum is {words}", f"every gradient is {factor:.4g} times the reference's, as if the sum were {words}"
    )


def _divisors(recipe: Recipe) -> Iterator[tuple[float, str]]:
    """Yield the factor that each usual wrong denominator of the mean puts on the gradient, with words for it."""
    drawn = batches.draw(recipe)
    labels, attended = drawn["labels"], drawn["attention_mask"]
    count = int((labels[:, 1:] != IGNORED).sum())
    yield count, "not divided at all"
    yield count / len(labels), "divided by the number of rows"
    yield count / int((labels != IGNORED).sum()), "divided by a count of the labels before the shift"
    for part in (slice(None), slice(1, None)):
        yield count / int(attended[:, part].sum()), "divided by the attention mask's count, which includes the prompts"
        yield count / labels[:, part].numel(), "divided by the number of all positions, masked or not"
        for answers in (batches.answers(labels)[:, part], batches.answers(labels[:, part])):
            if (labels[:, part][answers] == IGNORED).any():
                yield count / int(answers.sum()), "divided by the answers' lengths, masked turns included"


def _predicted(runs: Runs, evidence: FirstGradient) -> Explanation | None:
    """Return the fault whose gradients are the step's, if need be up to a wrong average over ranks or micro-batches."""
    fitting: list[tuple[Fault, float]] = []
    unexplained = evidence.whole.error(evidence.whole.factor)
    for fit in runs.fits(evidence.got):
        whole = gaps.total(fit.gaps.values())
        scale = gaps.ratio(whole.error(0), evidence.whole.size)  # the tolerances are for gradients of the right size
        is_within = all(gap.error(whole.factor) <= scale * evidence.allowed[name] for name, gap in fit.gaps.items())
        if is_within and whole.error(whole.factor) < unexplained / 4:
            fitting.append((fit.fault, whole.factor))
    for value, scaling in ((1.0, ""), *_averages(evidence)):
        faults = list(dict.fromkeys(fault for fault, factor in fitting if _is_close(factor, value, evidence)))
        if len(faults) > 1 and not all(fault.is_mean_of_means for fault in faults):
            return None  # this batch cannot tell them apart
        if faults:
            cause = faults[0].cause if len(faults) == 1 else "a mean of means"
            return Explanation(cause, f"{cause}{scaling}", faults[0].advice)
    return None


def _averages(evidence: FirstGradient) -> Iterator[tuple[float, str]]:
    for count, _ in evidence.part_counts:
        yield 1 / count, f", and the gradient is divided by {count}"
        yield count, f", and the gradient is multiplied by {count}"


def _is_close(factor: float, value: float, evidence: FirstGradient) -> bool:
    """The tolerance is tight, since a fitted factor averages out the rounding errors of many elements."""
    return math.isclose(factor, value, rel_tol=max(2e-5, evidence.noise.roundoff))
