"""The test cases of a distillation loss. A *family* is a named case, run in several dtypes and world sizes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from conformance.losses.cases import covering, table, teachers
from conformance.losses.cases.choices import Teacher
from conformance.losses.cases.problem import Family, also_at_quick, edition, family
from conformance.losses.cases.table import SOME_MEAN, WATCHED

ALL_CLASSES = 10**9  # a top_k larger than any vocabulary
TEACHER_ROWS = ("flat", "edge_peak", "flat_tail", "ties", "distant_maxima", "rising", "trained")
_TWO = "fp32 bf16"
_WARM, TOP_5 = {"temperature": 2.0, "beta": 0.2}, {"top_k": 5}


def _shared() -> Iterable[Family]:
    """Yield the families of the shared table that apply to distillation.

    Where a family puts its targets at the shard edges or in one shard, the teacher's likeliest classes go there.
    """
    target_only = (
        "winning_targets",
        "losing_targets",
        "same_targets",
        "zero_targets",
        "frequent_targets",
        "ascending_targets",
    )
    for each in table.FAMILIES:
        problem = each.problem
        has_other_options = any(name != "temperature" or value is True for name, value in problem.options.items())
        if (
            (problem.optional or not has_other_options)
            and problem.needs <= {"uneven", "padded"}
            and problem.name not in target_only
        ):
            # Not for a linear head: a matrix product cannot make -inf, and would overflow at the largest scale.
            plain = problem.rows.startswith("masked") or math.isinf(problem.scale)
            yield replace(each, head="logits") if plain else each


def _with_teacher(name: str, teacher_rows: str, quick: str = "", standard: str = _TWO, **fields: Any) -> Family:
    return family(f"teacher_{name}", quick, standard, teacher=Teacher(teacher_rows), **fields)


def _top_k(name: str, k: int, quick: str = "", standard: str = _TWO, **fields: Any) -> Family:
    chosen = {"top_k": k} | fields.pop("options", {})
    return family(f"top_k_{name}", quick, standard, options=chosen, needs=frozenset({"top_k"}), optional=True, **fields)


TEACHERS = [
    *(_with_teacher(kind, kind, "fp32") for kind in teachers.ALIKE),
    *(_with_teacher(f"{kind}_at_30", kind, scale=30.0) for kind in teachers.ALIKE),
    _with_teacher("close_far_up", "close", offset=1),
    _with_teacher("close_and_trained", "close", rows="trained", reduction="mean"),
    *(_with_teacher(kind, kind, "fp32" * (kind in ("flat", "flat_tail", "distant_maxima"))) for kind in TEACHER_ROWS),
    *(_with_teacher(f"and_student_{kind}", kind, rows=kind) for kind in ("flat_tail", "edge_peak", "distant_maxima")),
    _with_teacher("rising_wide", "rising", "", "fp32", tokens=(2, 4), width=4500),
    family("teacher_far_up", "fp32", _TWO, teacher=Teacher(offset=1)),
    family("teacher_far_down", "", _TWO, teacher=Teacher(offset=-1), offset=1),
    family("teacher_sharper", "", _TWO, teacher=Teacher(scale=30.0)),
    family("teacher_flatter", "", _TWO, teacher=Teacher(scale=0.1), scale=30.0),
    *(family(f"masked_{side}{part}", "fp32" * (not part), _TWO, rows=rows, teacher=Teacher(masked=side), head="logits")
      for side in teachers.MASKS for part, rows in (("", "masked_columns"), ("_shard", "masked_shard"))),
    family("teacher_requires_grad", "fp32", "fp32", teacher=Teacher(requires_grad=True)),
    family("teacher_in_fp32", "", "bf16", "bf16 fp16", dtypes={"teacher": "fp32"}, head="logits"),
    table.spoiled("nan_teacher", "teacher edges nan", "fp32", head="logits"),
    table.spoiled("nan_teacher_ignored", "teacher ignored nan", head="logits", **SOME_MEAN),
    *(family(f"beta_{name}", "fp32" * (name == "low"), _TWO, options={"beta": beta}, scale=3.0,
             tags=WATCHED if name == "low" else ())
      for name, beta in (("low", 0.1), ("high", 0.9), ("slight", 0.001))),
    family("temperature_2", "", _TWO, options={"temperature": 2.0}, reduction="mean", scale=3.0),
]  # fmt: skip

TOP_K = [
    _top_k("5", 5, _TWO, scale=2.0, tags=WATCHED),
    _top_k("1", 1, "fp32"),
    _top_k("all", ALL_CLASSES, "fp32"),
    _top_k("past_a_shard", 15, "fp32"),
    *(_top_k(place, 4, "fp32", targets=place) for place in ("edges", "first_shard", "last_shard")),
    _top_k("ties", 5, "fp32", teacher=Teacher(ties=True), head="logits"),
    _top_k("ties_at_1", 1, teacher=Teacher(ties=True), head="logits"),
    *(_top_k(kind, 5, teacher=Teacher(rows=kind)) for kind in (*teachers.ALIKE, "flat", "trained", "flat_tail")),
    _top_k("both_trained", 5, teacher=Teacher(rows="close"), rows="trained"),
    _top_k("scale_30", 5, scale=30.0),
    _top_k("far_down", 5, offset=-1),
    _top_k("masked", 5, rows="masked_shard", head="logits"),
    _top_k("options", 5, "fp32", options=_WARM, split="ragged", **SOME_MEAN, tags=WATCHED),
    _top_k("padded", 5, padding="few", targets="edges"),
    _top_k("empty_shard", 5, split="empty_first", least_ranks=2),
    _top_k("64", 64, tokens=(2, 4), classes=32000, scale=3.0),
    _top_k("1100", 1100, "", "fp32", tokens=(2, 2), width=2100, scale=3.0),
]


def _crossed() -> list[Family]:
    """Build families that cover every pair of the choices below. A change would alter every released one."""
    keywords: dict[str, list[Any]] = {"temperature": [None, 0.5, 4.0], "beta": [None, 0.8], "top_k": [None, None, 3]}
    factors: dict[str, list[Any]] = keywords | {
        "dtype": ["fp32", "fp32", "bf16", "fp16"],
        "teacher": ["normal", "close", "trained"],
        "mode": ["train", "train", "autocast", "no_grad"],
        "frozen": [(), (), ("hidden",), ("weight",)],
        "reduction": ["none", "mean", "sum"],
        "ignored": [None, "some", "tail"],
        "split": ["even", "ragged"],
        "padding": [None, "few"],
        "memory": ["plain", "leaf", "transposed"],
    }
    crossed = []
    for index, row in enumerate(covering.pairwise(factors, lambda row: True)):
        dtype, chosen = row.pop("dtype"), {name: value for name in keywords if (value := row.pop(name))}
        row |= {"frozen": frozenset(row["frozen"]), "options": chosen, "teacher": Teacher(row["teacher"])}
        row |= {"tags": WATCHED if index % 3 == 0 else ()}
        crossed.append(family(f"crossed_{index:03}", "", dtype, dtype, optional=True, scale=3.0, **row))
    return crossed


_CAPPED: dict[str, Any] = {"needs": frozenset({"softcap"}), "optional": True}
SOFT_CAPS = [
    family("softcap", _TWO, options={"softcap": 8.0}, scale=10.0, tags=WATCHED),
    family("softcap_options", "fp32", _TWO, options=_WARM | {"softcap": 3.0}, scale=10.0, split="ragged", **SOME_MEAN,
           **_CAPPED),
    family("softcap_padded", "fp32", _TWO, options={"softcap": 30.0}, padding="few", offset=-1),
    family("softcap_close", "", _TWO, options={"softcap": 30.0}, scale=30.0, teacher=Teacher("close")),
    family("softcap_small", "", _TWO, options={"softcap": 0.5}, scale=3.0),
    family("softcap_large", "", _TWO, options={"softcap": 1000.0}, scale=300.0),
    family("softcap_saturated", "", "fp32 fp16", options={"softcap": 30.0}, scale=3000.0),
    family("softcap_wide", "", _TWO, options={"softcap": 8.0}, scale=10.0, tokens=(2, 4), width=4099),
]  # fmt: skip

EVERY_KIND = [
    # A teacher has no distribution at padding. The masked tokens' gradient must be 0 all the same.
    table.spoiled("blank_teacher", "teacher blank -inf", "fp32", head="logits", one_world="quick", **SOME_MEAN),
    family("teacher_all_options", "fp32", _TWO, options={"temperature": 3.0, "beta": 0.8}, teacher=Teacher(scale=10.0),
           optional=True, one_world="quick", **SOME_MEAN),
    family("beta_nearly_1", "fp32", _TWO, options={"beta": 0.999}, scale=3.0, one_world="quick"),
    _with_teacher("equal_at_first", "equal_at_first", "fp32", head="logits", reduction="mean", one_world="quick"),
    _with_teacher("wide_tail", "flat_tail", "fp32", tokens=(1, 4), width=8192, one_world="quick"),
    family("teacher_requires_grad_options", "bf16", _TWO, teacher=Teacher(requires_grad=True), options=_WARM,
           padding="few", optional=True, one_world="quick", **SOME_MEAN),
    # The teacher has fewer than k classes with any probability.
    _top_k("past_the_mask", 15, "fp32", rows="masked_shard", head="logits", one_world="quick"),
    *also_at_quick(TEACHERS, teacher_far_down="fp32", beta_slight="fp32", teacher_in_fp32="bf16",
                   teacher_close_at_30="fp32", masked_teacher_shard="fp32", nan_teacher_ignored="fp32",
                   teacher_rising_wide="fp32"),
    *also_at_quick(TOP_K, top_k_64="fp32", top_k_trained="fp32", top_k_far_down="fp32", top_k_padded="fp32",
                   top_k_masked="fp32", top_k_scale_30="fp32", top_k_1100="fp32", top_k_empty_shard="fp32",
                   top_k_equal="fp32"),
]  # fmt: skip

FAMILIES = [*_shared(), *edition(2, *TEACHERS, *TOP_K, *_crossed()), *edition(3, *SOFT_CAPS, *EVERY_KIND)]
FAMILIES += edition(
    4, family("top_k_small_tail", "fp32", "fp32 bf16", options=TOP_5, teacher=Teacher(has_a_sure_student=True))
)
