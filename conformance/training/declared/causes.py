"""Why a training step's gradient is wrong. A cause is named only if it fits the numbers and two simpler reruns."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from conformance.core.wording import listing
from conformance.engine.finding import Finding
from conformance.report.model import Explanation
from conformance.training.declared import batches
from conformance.training.declared.batches import IGNORED, Recipe
from conformance.training.declared.capture import Gradients
from conformance.training.declared.expected import Expected, dense, largest
from conformance.training.declared.hypotheses import Fault
from conformance.training.declared.stepping import Results

_WORDS = {2: "two", 3: "three", 4: "four", 6: "six"}
_AVERAGING = {
    False: "DDP and FSDP average over the ranks, so multiply a loss that is divided by the global count by that size",
    True: "the ranks' gradients add up where they should average, or the loss is multiplied by that size twice",
}


@dataclass(frozen=True)
class Controls:
    """What two simpler reruns of a failing training step showed. An ``is_right_*`` is None if that one did not run."""

    mesh: Mapping[str, int]  # of the failing step and of the reruns
    is_right_when_even: bool | None  # with as many tokens in each rank and micro-batch as in any other
    is_right_in_one_micro_batch: bool | None
    predictions: Callable[[], list[tuple[Fault, Gradients]]]  # each known fault's gradients, which cost a run


@dataclass(frozen=True)
class Failure:
    """A training step with a wrong gradient, and the evidence from which its cause is sought."""

    results: Results
    expected: Expected
    recipe: Recipe
    controls: Controls
    counts_tokens: bool  # whether the reference is the mean over the tokens of the suite's own batch

    @property
    def got(self) -> Gradients:
        return self.results[0].gradients


def explain(finding: Finding, failure: Failure, replicas_agree: bool) -> Finding:
    """Return the ``finding`` of a wrong gradient with the first cause that fits added, if any does.

    If none does and an fp32 step's error is small, add a hint about 16-bit arithmetic instead.
    """
    rules = [_untied, _missing, _not_finite, *([] if replicas_agree else [_unsynced])]
    # Where few parts have tokens, a mean of means is also the right gradient times a number.
    rules += [_predicted, _scaled] if failure.controls.is_right_when_even else [_scaled, _predicted]
    rules += [_partly_scaled, _from_controls]
    found = next(filter(None, (rule(failure) for rule in rules)), None)
    if found:
        return finding.because(found.cause, found.advice, found.fact)
    if failure.recipe.dtype == "fp32" and _relative_error(failure) < 2**-5:
        hint = "errors this small can come from 16-bit arithmetic: if the trainer uses any, declare dtypes={'bf16'}"
        return finding.with_line(hint)
    return finding


def _untied(failure: Failure) -> Explanation | None:
    """Return a cause if a tied weight became two parameters whose gradients add up to the right one, or else None."""
    for first, second in failure.results[0].untied:
        together = dense(failure.got[first]) + dense(failure.got[second])
        if failure.expected.errors({first: together})[first] <= 1:
            fact = f"{first} and {second} were tied, and are now two parameters that each get a part of the gradient"
            return Explanation("tied weights were untied", fact, "tie them again after sharding")
    return None


def _missing(failure: Failure) -> Explanation | None:
    """Return a cause if all the wrong parameters are in no optimizer, have no gradient, or are frozen yet have one.

    Otherwise return None.
    """
    wrong = _wrong(failure)
    if wrong and all(name in failure.results[0].not_handed for name in wrong):
        return Explanation("the optimizer lacks some parameters", f"no optimizer holds {listing(wrong)}")
    if wrong and all(failure.got[name] is None for name in wrong):
        return Explanation("some parameters get no gradient", f"no gradient reaches {listing(wrong)}")
    if wrong and failure.recipe.step.frozen and all(failure.expected.gradients[name] is None for name in wrong):
        return Explanation("a frozen parameter is trained", f"{listing(wrong)} was frozen, and has a gradient")
    return None


def _not_finite(failure: Failure) -> Explanation | None:
    """Return a cause if the gradient has a NaN or an infinity, but is right with equal token counts; else None."""
    if math.isfinite(_relative_error(failure)) or not failure.controls.is_right_when_even:
        return None
    if failure.recipe.step.mask in ("prompts", "short_rows"):
        return Explanation("the gradient is not finite once tokens are masked")
    key = "the gradient is not finite when some rows or positions have nothing to learn"
    return Explanation(key, advice="a count of 0 may be divided by")


def _unsynced(failure: Failure) -> Explanation:
    """Return the cause for ranks whose gradients differ, saying whether their mean or sum would be right."""
    ranks = len(failure.results)
    total = {name: sum(dense(result.gradients[name]) for result in failure.results.values()) for name in failure.got}
    for how, factor in (("mean", ranks), ("sum", 1)):
        errors = failure.expected.errors(total, factor=factor)  # type: ignore[arg-type]
        if all(errors[name] <= 1 for name in _wrong(failure, every_rank=True)):
            fact = f"the replicas differ, and the {how} of their gradients is right"
            advice = "the gradients are not synced over all ranks before the step"
            return Explanation("the replicas differ", fact, advice)
    return Explanation("the replicas differ")


def _scaled(failure: Failure) -> Explanation | None:
    """Return a cause if every gradient is the reference's times one common factor, and otherwise None.

    Where it can, the cause names the factor: a mesh size, the micro-batches, a wrong sign or token count, or clipping.
    """
    factor = _factor(failure, failure.expected.gradients, list(failure.got))
    if factor is None:
        return None
    # A size of the mesh cannot be the fault if the same split is right with even counts.
    size_factors = [] if failure.controls.is_right_when_even else list(_size_factors(failure))
    for value, found in size_factors + list(_count_factors(failure)):
        if _is_close(factor, value, failure):
            return Explanation(f"every gradient is {found.cause}", f"every gradient is {found.fact}", found.advice)
    fact = f"every gradient is {_times(factor)}"
    # Tied parameters appear under each name, and count once.
    squares = {float(dense(values).square().sum()) for values in failure.got.values()}
    norm = math.sqrt(sum(squares))
    limit = float(f"{norm:.1g}")
    if 0 < factor < 1 and _is_close(norm, limit, failure):
        advice = (
            "the suite sees the gradient after clipping, and its reference does not clip: turn that off for the check"
        )
        return Explanation("the gradient is clipped", f"{fact}, and their norm is {limit:g}, as after clipping", advice)
    count = int((batches.draw(failure.recipe)["labels"][:, 1:] != IGNORED).sum())
    is_whole = abs(count / factor - round(count / factor)) < 0.005 and count / factor < 10 * count
    if failure.counts_tokens and failure.recipe.dtype == "fp32" and factor > 0 and is_whole:
        words = f"{fact}, as if the sum were divided by {count / factor:,.0f} tokens, not {count:,}"
        return Explanation("the sum is divided by a wrong count of tokens", words)
    controls = _from_controls(failure)
    if controls:
        return replace(controls, fact=f"{fact} here; it is {controls.fact}")
    return Explanation("every gradient is off by one factor", fact)


def _partly_scaled(failure: Failure) -> Explanation | None:
    """Return a cause if the wrong parameters' gradients are all off by a mesh size or the number of micro-batches.

    Products and inverses of those numbers count too. Otherwise return None.
    """
    wrong = _wrong(failure)
    factor = _factor(failure, failure.expected.gradients, wrong) if wrong else None
    if factor is not None:
        for value, found in _size_factors(failure):
            if _is_close(factor, value, failure):
                fact = f"the gradient of {listing(wrong)} is {found.fact}; the others are right"
                return Explanation(f"some gradients are {found.cause}", fact)
    return None


def _predicted(failure: Failure) -> Explanation | None:
    """Return the known fault, such as a mean of means, whose simulated gradients match the step's wrong ones.

    The match may be up to a factor of mesh sizes or the number of micro-batches. Returns None if no fault matches, or
    if unrelated ones match equally.
    """
    fitting = []
    for fault, gradients in failure.controls.predictions():
        # A fault that needs micro-batches cannot be the one that the run with one also has, and the reverse.
        if failure.controls.is_right_in_one_micro_batch not in (None, fault.needs_micro_batches):
            continue
        # The fault must differ from a multiple of the right answer, unless the even control rules a plain factor out.
        is_a_multiple = _factor(failure, failure.expected.gradients, list(gradients), gradients) is not None
        if is_a_multiple and not (failure.controls.is_right_when_even and fault.needs_uneven_counts):
            continue
        factor = _factor(failure, gradients, list(failure.got))
        if factor is not None:
            fitting.append((fault, factor))
    for value, scaling in ((1.0, Explanation("")), *_size_factors(failure)):
        faults = list(dict.fromkeys(fault for fault, factor in fitting if _is_close(factor, value, failure)))
        if faults:
            if len(faults) > 1 and not all(fault.needs_uneven_counts for fault in faults):
                return None  # this batch cannot tell them apart
            words = ", ".join(filter(None, (faults[0].cause if len(faults) == 1 else "a mean of means", scaling.cause)))
            return Explanation(words, _with_micro_batches(failure, words), faults[0].advice)
    return None


def _from_controls(failure: Failure) -> Explanation | None:
    """Return a cause that says only which simpler run was right: equal token counts, or one micro-batch.

    Returns None if neither was, or if the case has tied weights, a frozen parameter or long rows.
    """
    if failure.recipe.step.tied or failure.recipe.step.frozen or failure.recipe.step.long_rows:
        return None  # the even control differs from these in more than its counts
    if failure.controls.is_right_when_even:
        key = "right when no token is masked unevenly, and wrong when the parts' counts differ"
        advice = "look for a mean or a count that each part takes by itself"
        return Explanation(key, _with_micro_batches(failure, key), advice)
    if failure.controls.is_right_in_one_micro_batch:
        return Explanation("right with one micro-batch, and wrong with several", _with_micro_batches(failure, "wrong"))
    return None


def _with_micro_batches(failure: Failure, words: str) -> str:
    """Reword the cause ``words`` to add that the step is right with one micro-batch, if it is."""
    if not failure.controls.is_right_in_one_micro_batch:
        return words
    count = failure.recipe.step.micro_batches
    words = words.replace("a mean of means over the micro-batches", "a mean of means")
    ending = f"with {_WORDS.get(count, count)}"
    if "," in words:
        return f"right with one micro-batch; {ending}, {words}"
    return f"right with one micro-batch, {words} {ending}"


def _count_factors(failure: Failure) -> Iterator[tuple[float, Explanation]]:
    """Yield (gradient / right gradient, cause) for a wrong sign, and for each usual wrong denominator of the mean."""
    yield -1, Explanation("the negative of the right one", "the negative of the right one")
    if not failure.counts_tokens:
        return
    drawn = batches.draw(failure.recipe)
    labelled, attended = drawn["labels"] != IGNORED, drawn["attention_mask"]
    count = int(labelled[:, 1:].sum())
    for divisor, words in (
        (1, "that of a sum, not a mean"),
        (labelled.sum(), "divided by a count of the labels before the shift"),
        (attended[:, 1:].sum(), "divided by a count of the attention mask, which includes the prompts"),
        (attended.sum(), "divided by a count of the attention mask, which includes the prompts"),
        (attended[:, 1:].numel(), "divided by the number of all positions, masked or not"),
        (attended.numel(), "divided by the number of all positions, masked or not"),
        (len(attended), "divided by the number of rows"),
    ):
        # In a batch with no padding or prompts several of these counts are equal, and then none is named.
        if divisor == 1 or (attended.sum() < attended.numel() and labelled.sum() < attended.sum()):
            yield count / int(divisor), Explanation(words, f"{_times(count / int(divisor))}, as if {words}")


def _size_factors(failure: Failure) -> Iterator[tuple[float, Explanation]]:
    """Yield (factor, cause) for each way that wrong averaging over ranks or micro-batches could scale a gradient.

    The factors are the dp, sp and tp sizes and the number of micro-batches, their products, and the inverses of all
    these. If the step is right with one micro-batch, only the number of micro-batches is used.
    """
    sizes = {**failure.controls.mesh, "micro_batches": failure.recipe.step.micro_batches}
    sizes = {name: size for name, size in sizes.items() if size > 1}
    if failure.controls.is_right_in_one_micro_batch:
        sizes = {"micro_batches": sizes["micro_batches"]}
    for count in range(1, len(sizes) + 1):
        by_size: dict[int, list[str]] = {}
        for names in itertools.combinations(sizes, count):
            by_size.setdefault(math.prod(sizes[name] for name in names), []).append(" x ".join(names))
        for size, alike in by_size.items():
            if failure.controls.is_right_in_one_micro_batch is False:  # so the micro-batches alone are not at fault
                alike = [name for name in alike if name != "micro_batches"] or alike
            named = f"{' and '.join(alike)} {'is' if len(alike) == 1 else 'are each'} {size}"
            for value, how in ((1 / size, "divided"), (size, "multiplied")):
                advice = _AVERAGING[value > 1] if alike in (["dp"], ["dp x sp"]) else ""
                yield value, Explanation(f"{how} by {' or '.join(alike)}", f"{_times(value)}, and {named}", advice)


def _factor(failure: Failure, base: Gradients, names: list[str], got: Gradients | None = None) -> float | None:
    """Return ``c`` such that ``got = c * base`` within the tolerance for the parameters ``names``, or else None.

    ``got`` defaults to the gradients of the failing step on rank 0.
    """
    got = failure.got if got is None else got
    pairs = [(dense(got[name]), dense(base[name])) for name in names]
    square = sum(float(b.square().sum()) for _, b in pairs)
    factor = sum(float((a * b).sum()) for a, b in pairs) / square if square else 0
    if not factor or not math.isfinite(factor):
        return None
    # The tolerances are for gradients of the right size.
    right = sum(float(dense(failure.expected.gradients[name]).square().sum()) for name in names)
    errors = failure.expected.errors(got, base, factor)
    return factor if all(errors[name] <= math.sqrt(square / (right or square)) for name in names) else None


def _is_close(factor: float, value: float, failure: Failure) -> bool:
    """Return whether a gradient's fitted scale ``factor`` equals the candidate ``value``, up to rounding.

    The tolerance is tight, since a least-squares fit averages out the rounding errors of many elements.
    """
    return math.isclose(factor, value, rel_tol=4e-3 if failure.recipe.dtype == "bf16" else 2e-5)


def _times(factor: float) -> str:
    """Word a gradient's scale factor for a message, as in "1/2 of the right one" or "3 x the right one"."""
    fraction = Fraction(factor).limit_denominator(64)
    if 0 < factor < 1 and math.isclose(factor, fraction, rel_tol=2e-5):
        return f"{fraction} of the right one"
    return f"{factor:.4g} x the right one"


def _wrong(failure: Failure, every_rank: bool = False) -> list[str]:
    """Return the parameters whose gradient is wrong on rank 0, or with ``every_rank`` on any."""
    results = failure.results.values() if every_rank else [failure.results[0]]
    errors = [failure.expected.errors(result.gradients) for result in results]
    return [name for name in failure.got if any(by_name[name] > 1 for by_name in errors)]


def _relative_error(failure: Failure) -> float:
    """Return the largest absolute error of a gradient on any rank, divided by the reference's largest magnitude."""
    right = failure.expected.gradients
    gaps = (dense(result.gradients[name]) - dense(right[name]) for result in failure.results.values() for name in right)
    return max(map(largest, gaps)) / max(largest(dense(values)) for values in right.values())
