"""``token_weight``: a factor on each token's loss, which leaves a mean's divisor as it is."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.problem import EVERY_DTYPE, Family, edition, family
from conformance.losses.cases.table import EVERYTHING, SOME_MEAN, WATCHED, WEIGH
from conformance.losses.cases.tensors import PER_TOKEN, Inputs, Spec

SPEC = Spec("token_weight", PER_TOKEN, keyword=True)


def fields(**given: Any) -> dict[str, Any]:
    """Return keywords for ``family`` that weigh the tokens. ``given`` adds others."""
    options, needs = given.pop("options", {}) | {SPEC.name: True}, given.pop("needs", frozenset()) | {SPEC.name}
    return {"options": options, "needs": needs, "optional": True} | given


def _family(name: str, quick: str = "fp32", standard: str = "fp32 bf16", **given: Any) -> Family:
    return family(f"token_weight_{name}", quick, standard, **fields(**{"one_world": "quick"} | given))


FAMILIES = edition(
    4,
    _family("mean", "fp32 bf16", EVERY_DTYPE, one_world=None, subgroups=True, tags=WATCHED, **SOME_MEAN),
    _family("sum", reduction="sum", split="ragged"),
    _family("options", options=EVERYTHING | WEIGH, scale=3.0, **SOME_MEAN),
    _family("per_token", ignored="some"),
    _family("ignored_class_0", options={"ignore_index": 0}, **SOME_MEAN),
    _family("long", "", "fp32 fp16", tokens=(3, 701), width=3, **SOME_MEAN),
    _family("scaled", "", "fp16", upstream="large", **SOME_MEAN),
    _family("in_fp32", "", "bf16", dtypes={SPEC.name: "fp32"}, **SOME_MEAN),
    _family("strided", "", "fp32", target_memory="transposed", **SOME_MEAN),
    _family("soft_labels", "", "fp32", targets="soft", layouts=("mesh",), reduction="mean"),
)


def draw(case: Case, rng: np.random.Generator) -> Array:
    """Draw weights with some zeros. Some are negative, as advantages are, except where 16-bit sums would cancel."""
    weights = rng.uniform(0.1 if case.narrow_dtype else -1, 2.5, case.partition.count)
    weights[2::5] = 0
    return weights


def of(inputs: Inputs) -> Tensor | None:
    """Return the weights, fp64 ``[tokens]``, or None if the case has none."""
    return inputs.tensors[SPEC.name].double().reshape(-1) if SPEC.name in inputs.tensors else None


def hypotheses(case: Case, inputs: Inputs, divisor: float | None) -> Iterator[FaultHypothesis]:
    """Yield the usual faults. ``divisor`` is that of a plain mean, or None for any other reduction."""
    if (weights := of(inputs)) is None:
        return

    def unweighted(inputs: Inputs) -> Inputs:
        return replace(inputs, tensors=inputs.tensors | {SPEC.name: torch.ones_like(inputs.tensors[SPEC.name])})

    yield FaultHypothesis("it leaves token_weight out", case, inputs=unweighted)
    used = weights[inputs.kept.reshape(-1)]
    counts = {"the sum of token_weight": used.sum(), "the number of tokens whose weight is not 0": used.count_nonzero()}
    for words, count in counts.items() if divisor else ():
        cause = f"the mean is over the wrong count: it divides by {words}"
        yield FaultHypothesis(cause, case, factor=float(count) / (divisor or 1))
