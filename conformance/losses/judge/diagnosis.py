"""Finding the likely cause of wrong values, by testing fault hypotheses: guesses at what the loss computed instead.

Guesses are tested only where the loss is off by far more than rounding. ``report/consensus.py`` then checks a guess
that fits against the run's other failures.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from conformance.core.errors import SuiteFault
from conformance.engine.problems import Unsupported
from conformance.losses import heads, layouts, operations
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.tensors import PER_LOGIT
from conformance.losses.judge.compare import Comparison
from conformance.losses.judge.evidence import Evidence, TensorsByRank
from conformance.report.model import Diagnosis, Explanation

# By how many tolerances the right answer must be off. A single number matches some hypothesis by chance more easily.
CLEARLY_WRONG, CLEARLY_WRONG_NUMBER = 4, 30
MOST_ELEMENTS = 2**18  # of logits, in a case on which other references are computed


def diagnose(
    evidence: Evidence, held: TensorsByRank, comparisons: Sequence[Comparison], variant: int, symptom: str
) -> Diagnosis | None:
    """Test known faults against a loss's wrong values, and return which of them reproduce the values and which do not.

    ``held`` has each rank's results or gradients, ``comparisons`` their errors against the reference, and ``variant``
    selects the set of inputs. ``symptom`` is what the report says if it names no cause. Returns None if the error is
    too near the tolerance to diagnose.
    """
    wrong = [comparison for comparison in comparisons if comparison.share > 1]
    if all(part.spec.integer for part in wrong):
        return _of_class_ids(evidence, [part for part in comparisons if part.spec.integer], variant, symptom)
    if _is_fp32_inside(evidence, wrong):
        advice = "if that is meant, leave fp64 out of dtypes"
        return Diagnosis(symptom, (Explanation("fp64 input gets only fp32 accuracy", advice=advice),), ())
    worst = max(wrong, key=lambda comparison: comparison.share)
    if worst.share < (CLEARLY_WRONG if worst.got.numel() > 1 else CLEARLY_WRONG_NUMBER):
        return None
    # Test one group only: that is enough, and a wrong factor may differ between groups.
    mine = {rank: held[rank] for rank in evidence.case.grouping.members[worst.group]}
    wrong = [comparison for comparison in wrong if comparison.group == worst.group]
    names, fitting, refuted = {comparison.spec.name for comparison in wrong}, dict[str, Explanation](), list[str]()
    has_nan = any((part.got.isnan() & (part.shares > 1)).any() for part in wrong)
    is_small = evidence.case.partition.count * evidence.case.partition.columns <= MOST_ELEMENTS
    for each in _hypotheses(evidence, wrong, variant):
        is_a_factor = each.case is evidence.case and not each.inputs
        # Other labels or conventions may predict or allow a NaN that has another cause.
        explains_nan = each.case.conventions.get("all_ignored") != evidence.case.conventions.get("all_ignored")
        if each.cause in fitting or not (is_a_factor or is_small) or (has_nan and not explains_nan):
            continue
        try:
            operations.of(each.case).check_sizes(each.case)
            fits = _fits(evidence, each, mine, names, variant)
        except (Unsupported, SuiteFault):  # the case has no reference, or no tolerance, under this hypothesis
            continue
        if fits:
            fitting[each.cause] = Explanation(each.cause, each.fact, each.advice, each.is_vague)
        elif not has_nan:
            refuted.append(each.cause)
    found = [*fitting.values(), *filter(None, [_local_ids(evidence, wrong, variant)])]
    return Diagnosis(symptom, tuple(found), tuple(set(refuted) - fitting.keys()))


def _of_class_ids(evidence: Evidence, parts: Sequence[Comparison], variant: int, symptom: str) -> Diagnosis:
    """Say which of the usual faults give exactly the ranks' predictions."""
    faults = [evidence.expected(part.group, variant)[part.spec.name].usual_faults for part in parts]
    pairs = list(zip(parts, faults, strict=True))
    fitting = [
        words for words in faults[0] if all(part.got.equal(own[words][part.region].double()) for part, own in pairs)
    ]
    return Diagnosis(symptom, tuple(map(Explanation, fitting)), tuple(faults[0].keys() - fitting))


def _hypotheses(evidence: Evidence, wrong: Sequence[Comparison], variant: int) -> Iterator[FaultHypothesis]:
    """Yield guesses at what the loss computed instead of the right answer, to test against the ``wrong`` tensors.

    The order matters: if several guesses fit equally, the report names the first.
    """
    case, inputs = evidence.case, evidence.inputs(wrong[0].group, variant)
    what = " and the ".join(dict.fromkeys(part.spec.label for part in wrong))
    yield from layouts.of(case).factors(case, what)
    yield from heads.of(case).hypotheses(case)
    yield from layouts.of(case).hypotheses(case, inputs)
    yield from operations.of(case).hypotheses(case, inputs)
    if wrong[0].spec.returned:
        advice = "if these are log-probs, declare them in returns"
        yield FaultHypothesis("it has the wrong sign", case, advice, factor=-1)
    if ratio := _fitted_ratio(wrong):
        kind = "value" if wrong[0].spec.returned else "gradient"
        fact = f"the {what} is {ratio:.4g} x the right one"
        cause = f"the {kind} is off by a constant factor"
        yield FaultHypothesis(cause, case, factor=1 / ratio, fact=fact, is_vague=True)


def _fitted_ratio(wrong: Sequence[Comparison]) -> float | None:
    """Return the least-squares factor ``c`` in ``got = c * reference``, over all the ``wrong`` tensors.

    Returns None if fewer than 8 reference values are non-zero, or if ``c`` is not finite.
    """
    got, value = (torch.cat([getattr(part, name).flatten() for part in wrong]) for name in ("got", "value"))
    ratio = float((got * value).sum() / value.square().sum())
    return ratio if int((value != 0).sum()) >= 8 and math.isfinite(ratio) else None


def _fits(evidence: Evidence, hypothesis: FaultHypothesis, held: TensorsByRank, wrong: set[str], variant: int) -> bool:
    """Return whether all tensors are within the tolerance of what the fault hypothesis predicts.

    The tensors named in ``wrong`` are first multiplied by the hypothesis's ``factor``.
    """
    if hypothesis.case is not evidence.case or hypothesis.inputs:
        change, original = hypothesis.inputs or (lambda inputs: inputs), evidence.inputs
        evidence = replace(
            evidence, case=hypothesis.case, source=lambda group, variant: change(original(group, variant))
        )
    scaled = {
        rank: {
            name: (got.double() * hypothesis.factor).to(got.dtype) if name in wrong else got
            for name, got in own.items()
        }
        for rank, own in held.items()
    }
    return all(comparison.share <= 1 for comparison in evidence.compare(scaled, variant))


def _local_ids(evidence: Evidence, wrong: Sequence[Comparison], variant: int) -> Explanation | None:
    """Return an explanation if the loss seems to index its vocabulary shard by global class ids, and otherwise None.

    On a shard that does not start at class 0, the gradient's largest error is then at the local column ``target``.
    """
    for part in wrong:
        ids = evidence.inputs(part.group, variant).ids
        start = part.region[-1].start if part.spec.axes == PER_LOGIT and isinstance(part.region[-1], slice) else 0
        # In a narrow shard, the largest error would often be at that column by chance.
        if ids is None or part.spec.returned or not start or part.got.shape[-1] < 8:
            continue
        ids = ids[part.region[:-1]].reshape(-1)
        errors = (part.got - part.value).reshape(len(ids), -1).abs()
        informative = (ids >= 0) & (ids < min(errors.shape[1], start)) & (errors.amax(1) > 0)
        if len(ids[informative].unique()) >= 3 and (errors.argmax(1) == ids)[informative].double().mean() > 0.8:
            return Explanation("it takes the targets for local class ids, but they are global: subtract shard.start")
    return None


def _is_fp32_inside(evidence: Evidence, wrong: Sequence[Comparison]) -> bool:
    """Return whether a loss given fp64 seems to compute in fp32: its values fit fp32, and err by under 1e-5."""
    if evidence.case.problem.dtype != "fp64":
        return False
    errors = [(part.got - part.value).abs() / part.value.abs().max().clamp(min=1e-30) for part in wrong]
    is_rounded = all(part.got.equal(part.got.float().double()) for part in wrong)
    return is_rounded and all(error.max() < 1e-5 for error in errors)
