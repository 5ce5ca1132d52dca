"""The test cases that only a cross-entropy has. A *family* is a named case, run in several dtypes and world sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.losses.cases import covering, table
from conformance.losses.cases.choices import Tag, Values
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.problem import Family, also_at_quick, edition, family
from conformance.losses.cases.table import CAP, EVERYTHING, SMOOTH, SOME_MEAN, WATCHED, WEIGH
from conformance.losses.operations import predictions, sampled, token_weights

IGNORE_INDICES = edition(
    1,
    family("ignored_sum", ignored="some", reduction="sum", options={"ignore_index": -1}),
    family("ignored_class_0", ignored="some", reduction="mean", options={"ignore_index": 0}),
    family("ignored_class_7", "", ignored="some", options={"ignore_index": 7}),
    family("ignored_past_the_end", "", ignored="some", options={"ignore_index": 10**6}),
    slow_network=False,
)

OWN_OPTIONS = edition(
    1,
    family("smoothing", "fp32 bf16", options=SMOOTH, scale=3.0),
    family("smoothing_underflow", options=SMOOTH, rows="flat_tail"),
    family("smoothing_1000", "", options=SMOOTH, scale=1000.0),
    family("smoothing_heavy", "", options={"label_smoothing": 0.9}, targets="edges"),
    family("smoothing_ignored", options=SMOOTH, ignored="some", reduction="mean"),
    table.real("vocab_32000_smoothing", 32000, "fp32 fp16", options=SMOOTH),
    family("class_weight", options=WEIGH, tags=WATCHED),
    family("class_weight_mean", "", options=WEIGH, reduction="mean"),
    family("class_weight_ignored", options=WEIGH, ignored="some", reduction="mean"),
    family("class_weight_smoothing", options=WEIGH | SMOOTH),
    family("token_temperature", options={"temperature": True}, scale=3.0, tags=WATCHED),
    family("softcap", options=CAP, scale=30.0),
    family("softcap_far_down", options=CAP, offset=-1),
    family("z_loss", options={"z_loss": 0.01}, scale=3.0),
    family("z_loss_ignored", options={"z_loss": 0.01}, ignored="some"),
    family("bias", options={"bias": True}),
    family("padded_smoothing", padding="few", options=SMOOTH),
    family("padded_softcap", padding="few", options=CAP, offset=-1),
    family("entropy_alone", only_output="entropy", scale=2.0),
    family("log_probs_alone", only_output="log_probs"),
    slow_network=False,
)

CLASS_WEIGHTS: dict[str, Callable[[Array], Array]] = {
    "unit": np.ones_like,
    "normalised": lambda weight: weight / weight.sum() / 16,  # so that a mean's divisor is below 1
    "wide": lambda weight: weight**6,
    "mostly_zero": lambda weight: weight * (np.arange(len(weight)) % 3 == 0),
}
SOFT_LABELS = ("unnormalised", "one_hot", "teacher")
_TWO = "", "fp32 bf16"
_SOFT: dict[str, Any] = {"targets": "soft", "layouts": ("mesh",)}
_WIDER = dict.fromkeys(("class_weight", "temperature", "bias"), "fp32")
_TENSORS: dict[str, Any] = {"options": SMOOTH | dict.fromkeys(_WIDER, True), "optional": True, **SOME_MEAN}

EXTREMES = edition(
    2,
    family("smoothing_1", *_TWO, options={"label_smoothing": 1.0}, scale=3.0),
    family("smoothing_slight", "", "fp32", options={"label_smoothing": 1e-4}, scale=30.0),
    family("smoothing_two_classes", "", "fp32", options=SMOOTH, width=2),
    family("softcap_small", *_TWO, options={"softcap": 0.5}, scale=3.0),
    family("softcap_large", *_TWO, options={"softcap": 1000.0}, scale=300.0),
    family("softcap_saturated", "", "fp32 fp16", options=CAP, scale=3000.0),
    family("z_loss_1", *_TWO, options={"z_loss": 1.0}, reduction="mean"),
    family("z_loss_slight", "", "fp32", options={"z_loss": 1e-6}, scale=1000.0),
    family("z_loss_far_down", "", "fp32 bf16", options={"z_loss": 1e-4}, offset=-1),
    family("token_temperature_wide", *_TWO, options={"temperature": True}, values=Values(temperatures="wide")),
    family("bias_wide", *_TWO, options={"bias": True}, values=Values(biases="wide")),
    family("ignored_class_255", "", "fp32", ignored="some", reduction="mean", width=130, options={"ignore_index": 255}),
    *(family(f"class_weight_{kind}", *_TWO, options=WEIGH, values=Values(class_weights=kind), reduction="mean")
      for kind in CLASS_WEIGHTS),
    family("class_weight_sum", "", "fp32", options=WEIGH, reduction="sum"),
    family("class_weight_mostly_zero_smoothing", "", "fp32", options=WEIGH | SMOOTH, reduction="mean",
           values=Values(class_weights="mostly_zero")),
    family("class_weight_padded", "", "fp32", options=WEIGH, padding="few", reduction="mean"),
    family("class_weight_padded_smoothing", "fp32", "fp32 bf16", options=WEIGH | SMOOTH, padding="few",
           one_world="quick"),
    *(family(f"soft_labels_{kind}", "fp32" * (kind == "unnormalised"), "fp32 bf16",
             values=Values(soft_labels=kind), **_SOFT) for kind in SOFT_LABELS),
    *(family(f"soft_labels_unnormalised_{reduction}", "", "fp32", values=Values(soft_labels="unnormalised"),
             reduction=reduction, options=EVERYTHING | WEIGH, optional=True, **_SOFT) for reduction in ("mean", "sum")),
    family("soft_labels_long", "", "fp32", tokens=(3, 701), width=3, reduction="mean", **_SOFT),
    family("soft_labels_wide", "", "fp32", tokens=(2, 4), width=8300, values=Values(soft_labels="teacher"), **_SOFT),
    family("soft_labels_classes_second", "", "fp32", options={"dim": 1}, reduction="mean", **_SOFT),
    family("soft_labels_fp32", "", "bf16", "bf16 fp16", dtypes={"target": "fp32"}, mode="autocast", **_SOFT),
    family("options_in_fp32", "", "bf16 fp16", "bf16 fp16", dtypes=_WIDER, **_TENSORS),
    family("options_in_fp32_autocast", "", "bf16 fp16", "bf16 fp16", dtypes=_WIDER, mode="autocast", **_TENSORS),
    family("frozen_bias", *_TWO, options={"bias": True}, frozen=frozenset({"bias"})),
    family("only_the_bias_learns", *_TWO, options={"bias": True}, frozen=frozenset({"logits", "hidden", "weight"})),
    table.spoiled("nan_bias", "bias edges nan", options={"bias": True}),
    table.spoiled("nan_class_weight", "class_weight edges nan", options=WEIGH),
    table.spoiled("nan_soft_label", "target edges nan", **_SOFT),
    table.spoiled("minus_inf_smoothing", "logits edges -inf", options=SMOOTH, head="logits"),
)  # fmt: skip

EXTREMES_AT_QUICK = edition(
    3,
    *also_at_quick(EXTREMES, softcap_saturated="fp32", token_temperature_wide="fp32"),
    family("precision_token_temperature", "bf16", "bf16", "bf16", scale=8.0, options={"temperature": True},
           dtypes={"temperature": "fp32"}, tags={Tag.PRECISION}, one_world="full"),
)  # fmt: skip


def _crossed() -> list[Family]:
    """Build families that combine option values with modes, frozen inputs and kinds of shard.

    Any change to the choices below would change every released crossed_NNN case.
    """
    options: dict[str, list[Any]] = {
        "label_smoothing": [None, None, 0.1, 0.7],
        "temperature": [None, None, 0.3, 4.0, True],
        "softcap": [None, None, 2.0, 30.0],
        "z_loss": [None, None, 1e-4, 0.1],
        "bias": [None, True],
        "class_weight": [None, True],
    }
    factors: dict[str, list[Any]] = options | {
        "dtype": ["fp32", "fp32", "bf16", "fp16"],
        "mode": ["train", "train", "train", "autocast", "no_grad", "frozen"],
        "frozen": [(), (), ("hidden",), ("weight",), ("bias",)],
        "reduction": ["none", "mean", "sum"],
        "ignored": [None, "some", "prompt", "tail"],
        "upstream": ["random", "unit", "mask"],
        "split": ["even", "even", "ragged", "empty_last"],
        "padding": [None, None, "few"],
        "memory": ["plain", "plain", "leaf", "transposed"],
    }

    def allowed(row: dict[str, Any]) -> bool:
        return not (row["padding"] and row["split"] == "empty_last")

    crossed = []
    for index, row in enumerate(covering.pairwise(factors, allowed) + covering.scattered(factors, allowed, 70)):
        dtype, chosen = row.pop("dtype"), {name: value for name in options if (value := row.pop(name))}
        row |= {"frozen": frozenset(row["frozen"]), "options": chosen, "tags": WATCHED if index % 3 == 0 else ()}
        crossed.append(family(f"crossed_{index:03}", "", dtype, dtype, optional=True, scale=3.0, **row))
    return edition(2, *crossed)


FAMILIES = (
    *table.FAMILIES,
    *IGNORE_INDICES,
    *OWN_OPTIONS,
    *EXTREMES,
    *_crossed(),
    *EXTREMES_AT_QUICK,
    *sampled.FAMILIES,
    *predictions.FAMILIES,
    *token_weights.FAMILIES,
)
