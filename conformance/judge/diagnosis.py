"""Known causes. Each is a guess at what the loss computed instead, kept only if the numbers bear it out."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from conformance.cases.case import Case
from conformance.judge import oracle
from conformance.judge.compare import Comparison
from conformance.judge.evidence import Evidence, Held

Guess = Callable[[Evidence, Held, Sequence[Comparison], int], str | None]


def diagnose(evidence: Evidence, held: Held, comparisons: Sequence[Comparison], variant: int) -> str | None:
    wrong = [comparison for comparison in comparisons if comparison.share > 1]
    return next(filter(None, (guess(evidence, held, wrong, variant) for guess in GUESSES)), None)


def _fits(evidence: Evidence, held: Held, variant: int, case: Case | None = None) -> bool:
    other = evidence if case is None else replace(evidence, case=case, _known={})
    return all(comparison.share <= 1 for comparison in other.compare(held, variant))


def _convention(evidence: Evidence, held: Held, wrong: Sequence[Comparison], variant: int) -> str | None:
    case = evidence.case
    candidates = {
        "smoothing": (case.options.get("label_smoothing"), "uniform", "others", "it smooths by the other convention"),
        "all_ignored": (case.ignored == "all", "nan", "zero", "its mean over no tokens follows the other convention"),
        "hidden_grad": (
            wrong[0].name == "hidden",
            "summed",
            "partial",
            "the hidden gradient follows the other convention",
        ),
    }
    for key, (applies, first, second, words) in candidates.items():
        other = second if case.conventions[key] == first else first
        if applies and _fits(evidence, held, variant, replace(case, conventions={**case.conventions, key: other})):
            return f"{words}; if that is meant, declare conventions={{{key!r}: {other!r}}}"
    return None


def _times(held: Held, names: set[str], factor: float) -> Held:
    return {
        rank: {name: (got.double() * factor).to(got.dtype) if name in names else got for name, got in tensors.items()}
        for rank, tensors in held.items()
    }


def _world_size(evidence: Evidence, held: Held, wrong: Sequence[Comparison], variant: int) -> str | None:
    size, names = evidence.case.world_size, {comparison.name for comparison in wrong}
    what = "value" if wrong[0].name in evidence.case.returns else "gradient"
    for factor, words in ((1 / size, "multiplied"), (size, "divided")):
        if size > 1 and _fits(evidence, _times(held, names, factor), variant):
            return f"the {what} is scaled by the world size: it is the right one {words} by it"
    return None


def _count(evidence: Evidence, held: Held, wrong: Sequence[Comparison], variant: int) -> str | None:
    case, group = evidence.case, wrong[0].group
    if case.reduction != "mean" or case.narrow_dtype:  # one 16-bit number fits too many guesses
        return None
    inputs, members = evidence.inputs(group, variant), case.grouping.members[group]
    kept, right = oracle.kept(case, inputs), float(oracle.denominator(case, inputs))
    counts = {
        "all tokens, ignored ones too": len(kept),
        "the number of tokens, not their class weights": int(kept.sum()),
    }
    mine = {rank: held[rank] for rank in members}
    for words, count in counts.items():
        if right and count != right and _fits(evidence, _times(mine, set(held[members[0]]), count / right), variant):
            return f"the mean is over the wrong count: it divides by {words}"
    return None


def _local_ids(evidence: Evidence, held: Held, wrong: Sequence[Comparison], variant: int) -> str | None:
    """A later rank's gradient has the target's dip at the column that the id names within its own shard."""
    case = evidence.case
    for part in wrong:
        # In a narrow shard, the largest error would often be at that column by chance.
        if part.name != "logits" or case.targets == "soft" or not part.region[-1].start or part.got.shape[-1] < 8:
            continue
        ids = evidence.inputs(part.group, variant).target[part.region[:-1]].reshape(-1).long()
        errors = (part.got - part.value).reshape(len(ids), -1).abs()
        telling = (ids >= 0) & (ids < min(errors.shape[1], part.region[-1].start)) & (errors.amax(1) > 0)
        if len(ids[telling].unique()) >= 3 and (errors.argmax(1) == ids)[telling].double().mean() > 0.8:
            return "it takes the targets for local class ids, but they are global: subtract shard.start"
    return None


def _fp32_inside(evidence: Evidence, held: Held, wrong: Sequence[Comparison], variant: int) -> str | None:
    if evidence.case.dtype == "fp64" and all(torch.allclose(c.got, c.value, 1e-5, 1e-5) for c in wrong):
        return "fp64 input gets only fp32 accuracy; if that is meant, leave fp64 out of dtypes"
    return None


GUESSES: tuple[Guess, ...] = (_convention, _world_size, _count, _local_ids, _fp32_inside)
