"""Finding the likely cause of wrong values, by testing fault hypotheses: guesses at what the loss computed instead."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from conformance import heads, layouts, operations
from conformance.cases.hypotheses import FaultHypothesis
from conformance.cases.tensors import PER_LOGIT
from conformance.judge.compare import Comparison
from conformance.judge.evidence import Evidence, TensorsByRank


@dataclass(frozen=True)
class Cause:
    """A likely cause of a failure. ``words`` becomes the finding's ``cause``, and ``advice`` says how to fix it."""

    words: str
    advice: str = ""


def diagnose(evidence: Evidence, held: TensorsByRank, comparisons: Sequence[Comparison], variant: int) -> Cause | None:
    """Return the first known cause that explains the ranks' tensors in ``held``, or None."""
    wrong = [comparison for comparison in comparisons if comparison.share > 1]
    # Test one group only: that is enough, and a wrong factor may differ between groups.
    mine = {rank: held[rank] for rank in evidence.case.grouping.members[wrong[0].group]}
    for hypothesis in _hypotheses(evidence, wrong, variant):
        if _fits(evidence, hypothesis, mine, {comparison.spec.name for comparison in wrong}, variant):
            return Cause(hypothesis.cause, hypothesis.advice)
    return _local_ids(evidence, wrong, variant) or _fp32_inside(evidence, wrong)


def _hypotheses(evidence: Evidence, wrong: Sequence[Comparison], variant: int) -> Iterator[FaultHypothesis]:
    case, inputs = evidence.case, evidence.inputs(wrong[0].group, variant)
    yield from heads.of(case).hypotheses(case)
    yield from layouts.of(case).hypotheses(case, inputs)
    what, size = "value" if wrong[0].spec.returned else "gradient", case.grouping.size
    for factor, words in ((1 / size, "multiplied"), (size, "divided")) if size > 1 else ():
        yield FaultHypothesis(
            f"the {what} is scaled by the world size: it is the right one {words} by it", case, factor=factor
        )
    yield from operations.of(case).hypotheses(case, inputs)
    if wrong[0].spec.returned:
        yield FaultHypothesis(
            "it has the wrong sign", case, "if these are log-probs, declare them in returns", factor=-1
        )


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


def _local_ids(evidence: Evidence, wrong: Sequence[Comparison], variant: int) -> Cause | None:
    """Detect a loss that takes global class ids for local ones.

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
            return Cause("it takes the targets for local class ids, but they are global: subtract shard.start")
    return None


def _fp32_inside(evidence: Evidence, wrong: Sequence[Comparison]) -> Cause | None:
    """Detect a loss that computes in fp32 when it is given fp64."""
    if evidence.case.problem.dtype == "fp64" and all(torch.allclose(c.got, c.value, 1e-5, 1e-5) for c in wrong):
        return Cause("fp64 input gets only fp32 accuracy", "if that is meant, leave fp64 out of dtypes")
    return None
