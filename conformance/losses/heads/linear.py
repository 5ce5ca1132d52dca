"""The loss is fused with the head: it is given hidden states and a weight, whose logits are ``hidden @ weight.T``."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases import drawing
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import HiddenStates
from conformance.losses.cases.hypotheses import FaultHypothesis, other_conventions
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.problem import Problem, also_at_quick, edition, family
from conformance.losses.cases.table import EVERYTHING, WATCHED, spoiled
from conformance.losses.cases.tensors import TORCH_DTYPES, Axis, Spec
from conformance.losses.heads.base import Head
from conformance.losses.tolerances import expected, rounding
from conformance.losses.tolerances.expected import Expected

FAMILIES = edition(
    1,
    family("frozen_hidden", frozen=frozenset({"hidden"})),
    family("frozen_weight", frozen=frozenset({"weight"}), tags=WATCHED),
    family("accumulation", "bf16", tokens=(2, 2048), width=4, rows="repeated", targets="same", upstream="unit",
           time_limit=5),
    family("long_accumulation", "bf16", "bf16", tokens=(2, 32768), width=4, rows="repeated", targets="same",
           upstream="tiny", time_limit=10),
    slow_network=False,
)  # fmt: skip
_ALL: dict[str, Any] = {"options": EVERYTHING, "optional": True, "ignored": "some"}
FAMILIES += edition(
    2,
    *(family(f"hidden_{width}", "", "fp32 bf16", hidden=HiddenStates(width), tokens=(3, 5))
      for width in (1, 129, 1000, 4100)),
    family("hidden_8200", "", "fp32", hidden=HiddenStates(8200), tokens=(3, 5), reduction="mean", **_ALL),
    family("square_head", "", "fp32", hidden=HiddenStates(35), width=35),
    family("large_head", "", "fp32 bf16", hidden=HiddenStates(260), tokens=(2, 130), classes=4200, reduction="mean",
           time_limit=5, one_world="standard", **_ALL, tags=WATCHED),
    family("hidden_outliers", "", "fp32 bf16", hidden=HiddenStates(pattern="outliers")),
    family("hidden_zero_rows", "", "fp32", hidden=HiddenStates(pattern="zero_rows"), reduction="mean"),
    *(family(f"frozen_{name}_{reduction}", "", "fp32 bf16", frozen=frozenset({name}), reduction=reduction, **_ALL)
      for name in ("hidden", "weight") for reduction in ("none", "mean")),
    *(family(f"autocast_wide_weight_{reduction}", "bf16" * (reduction == "mean"), "bf16 fp16", "bf16 fp16",
             mode="autocast", dtypes={"weight": "fp32", "bias": "fp32"}, reduction=reduction, one_world="quick", **_ALL)
      for reduction in ("none", "mean")),
    family("autocast_wide_hidden", "", "bf16 fp16", "bf16 fp16", mode="autocast", dtypes={"hidden": "fp32"}),
    family("autocast_accumulation", "", "fp32", "fp32", mode="autocast", tokens=(2, 4096), width=4, rows="repeated",
           targets="same", upstream="unit", time_limit=5),
    family("bias_accumulation", "", "bf16", tokens=(2, 8192), width=4, rows="repeated", targets="same", upstream="tiny",
           options={"bias": True}, time_limit=10),
    spoiled("nan_weight", "weight edges nan"),
    spoiled("inf_weight", "weight edges inf", "", "fp32 fp16", reduction="mean"),
)  # fmt: skip
FAMILIES += edition(3, *also_at_quick(FAMILIES, hidden_1000="fp32"))


class Linear(Head):
    name = "linear"
    is_fused = True
    layouts = ("vocab", "batch")
    conventions: Mapping[str, tuple[str, ...]] = {"hidden_grad": ("summed", "partial")}
    families = FAMILIES
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {
        "hidden.width": (24, 1, 2, 7, 64, 130),
        "hidden.pattern": (None, "outliers", "zero_rows"),
    }

    def needs(self, problem: Problem) -> Problem:
        if not problem.rows.startswith("masked"):
            return problem
        # A matrix product cannot make -inf, so the masked columns come from a bias.
        return replace(problem, options={**problem.options, "bias": True}, needs=problem.needs | {"bias"})

    def narrow_dtype(self, problem: Problem) -> str | None:
        return "bf16" if (problem.mode, problem.dtype) == ("autocast", "fp32") else super().narrow_dtype(problem)

    def factors(self, conventions: Mapping[str, str]) -> tuple[Spec, ...]:
        partial = conventions["hidden_grad"] == "partial"
        return (
            Spec("hidden", (Axis.TOKENS, Axis.WHOLE), differentiable=True, factor=True, partial=partial),
            Spec("weight", (Axis.CLASSES, Axis.WHOLE), differentiable=True, factor=True),
        )

    def largest_scale(self, case: Case) -> float:
        # The hidden gradient multiplies by the weight once more, and so does its tolerance.
        return min(super().largest_scale(case) / 8, 1e100)

    def draw(self, case: Case, row_source: RowSource) -> tuple[list[Array], Array]:
        problem, rng, width = case.problem, row_source.rng, case.problem.hidden.width
        if problem.rows in ("normal", "classic", "repeated") and math.isfinite(problem.scale):
            hidden = rng.standard_normal((1 if problem.rows == "repeated" else row_source.count, width))
            hidden = np.resize(hidden, (row_source.count, width))
            weight = rng.standard_normal((case.partition.columns, width)) * row_source.scale / math.sqrt(width)
            if problem.hidden.pattern == "outliers":  # a few huge features, as language models have
                hidden[:, ::11], weight[:, ::11] = 300 + 30 * hidden[:, ::11], weight[:, ::11] / 100
            elif problem.hidden.pattern == "zero_rows":
                hidden[::3], weight[::4] = 0, 0
            if problem.offset:
                hidden[:, -1], weight[:, -1] = 1, drawing.offset(case)
            return [hidden, weight], hidden @ weight[: row_source.classes].T
        # Any other pattern is put in the weight, and each token's hidden state picks its row. A bias masks columns.
        rows = drawing.rows(case, row_source)
        masked, rows = np.isinf(rows[0]), np.where(np.isinf(rows), drawing.offset(case), rows)
        return self.factored(case, rows), np.where(masked, -math.inf, rows)

    def factored(self, case: Case, rows: Array) -> list[Array]:
        return [np.eye(len(rows)), np.ascontiguousarray(drawing.padded(case, rows).T)]

    def logits(self, factors: Sequence[Tensor]) -> Tensor:
        hidden, weight = factors
        return hidden.double().reshape(-1, hidden.shape[-1]) @ weight.double().T

    def logits_error(self, case: Case, factors: Sequence[Tensor], logits: Tensor) -> Tensor:
        narrow = rounding.narrow_unit(case)
        cast = 2 * narrow if rounding.autocasts(case) else 0
        terms = self.logits([factor.abs() for factor in factors])
        error = (rounding.product_unit(case, factors[0].shape[-1]) + cast) * terms + 2 * narrow * logits.abs()
        return error.masked_fill(logits.isinf(), 0)

    def gradients(
        self, case: Case, factors: Sequence[Tensor], exact: Tensor, own: Tensor, tolerance: Tensor
    ) -> list[Expected]:
        hidden, weight = (factor.double() for factor in factors)
        rows, ranks = hidden.reshape(len(exact), hidden.shape[-1]), len(case.partition.class_sizes)
        tolerance = tolerance + expected.twice_error(own, exact)
        terms, term_tolerances = expected.over_tokens(case, exact, tolerance)
        # Each rank's partial hidden gradient may be rounded, and rounded again as the all-reduce adds it.
        relative = rounding.product_unit(case, len(weight)) + rounding.narrow_unit(case) * ranks
        hidden_tolerance = (expected.into_a_product(case, exact, tolerance) + relative * exact.abs()) @ weight.abs()
        hidden_tolerance += rounding.smallest(case) * ranks
        # An overflow in the logits' gradient spreads through both products. A rank's share may overflow by itself.
        overflows = expected.overflows(own, exact)
        spoiled = overflows.any(1, keepdim=True).expand(rows.shape)
        if case.narrow_dtype and ranks > 1:
            spoiled = spoiled | (exact.abs() @ weight.abs() > torch.finfo(TORCH_DTYPES[case.narrow_dtype]).max)
        grad_hidden = Expected((exact @ weight).reshape(hidden.shape), hidden_tolerance.reshape(hidden.shape))
        return [
            grad_hidden.allowing_non_finite(spoiled.reshape(hidden.shape)),
            Expected(terms.T @ rows, term_tolerances.T @ rows.abs()).allowing_non_finite(overflows.any(0).unsqueeze(1)),
        ]

    def hypotheses(self, case: Case) -> Iterable[FaultHypothesis]:
        words = "the hidden gradient follows the other convention"
        is_sharded = len(case.partition.class_sizes) > 1
        return other_conventions(case, self.conventions, "hidden_grad", words) if is_sharded else ()
