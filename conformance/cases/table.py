"""The families that any operation can take. Operations, layouts and checks add their own.

A problem's name is part of case ids, which users keep in baselines: add rows in a new edition, and never change one.
"""

import math
from typing import Any

from conformance.cases.covering import pairwise
from conformance.cases.problem import EVERY_DTYPE, Family, edition, family


def real(name: str, classes: int, standard: str, **fields: Any) -> Family:
    """A real vocabulary: few tokens, and from level standard on."""
    return family(name, "", standard, tokens=(2, 4), classes=classes, scale=3.0, **fields)


SMOOTH = {"label_smoothing": 0.1}
WEIGH = {"class_weight": True}
CAP = {"softcap": 30.0}
EVERYTHING = SMOOTH | {"temperature": 0.7, "softcap": 8.0, "z_loss": 0.01, "bias": True}

SCALES = [
    family("unit_scale", EVERY_DTYPE, memory="leaf"),
    family("classic", tokens=(13, 17), rows="classic", scale=1000.0, reduction="mean", upstream="unit",
           subgroups=True),
    family("scale_30", "fp32 bf16", scale=30.0),
    family("scale_1000", "fp32 bf16 fp16", scale=1000.0),
    family("scale_max", "fp32 fp16", scale=math.inf),
    family("all_negative", rows="negative", scale=math.inf),
    family("offset_up", "fp32 bf16", scale=3.0, offset=1),
    family("offset_down", "fp32 fp16", scale=3.0, offset=-1),
]  # fmt: skip

ROWS = [
    family("flat", rows="flat"),
    family("edge_peak", rows="edge_peak", targets="edges"),
    family("flat_tail", rows="flat_tail"),
    family("ties", rows="ties"),
    family("distant_maxima", rows="distant_maxima"),
    family("rising", rows="rising", tokens=(2, 4), width=4500),
    family("masked_columns", rows="masked_columns"),
    family("masked_shard", "fp32 bf16", rows="masked_shard"),
    family("masked_shard_far_down", rows="masked_shard", offset=-1),
    family("masked_blocks", rows="masked_blocks", tokens=(2, 4), width=8300),
    family("lowest_columns", "", rows="lowest_columns", layouts=("vocab", "sequence", "mesh", "batch")),
]

TARGETS = [
    family("edge_targets", "fp32 bf16", targets="edges"),
    family("winning_targets", targets="winner", scale=5.0),
    family("losing_targets", targets="loser", scale=30.0),
    family("first_rank_targets", targets="first_shard"),
    family("last_rank_targets", "", targets="last_shard"),
    family("int32_targets", int32=True),
    family("ignored", ignored="some"),
    family("ignored_mean", "fp32 bf16", ignored="some", reduction="mean"),
    family("ignored_half", ignored="first_half", reduction="mean"),
    family("ignored_all", ignored="all", reduction="mean"),
    family("ignored_all_sum", "", ignored="all", reduction="sum"),
]

SIZES = [
    family("one_class_per_rank", width=1),
    family("width_64", "", width=64, targets="edges"),
    family("width_127", width=127, targets="edges"),
    family("width_129", width=129, rows="flat"),
    family("width_1023", "bf16", width=1023, targets="edges"),
    family("width_4097", "fp32 fp16", tokens=(2, 4), width=4097, targets="edges"),
    family("one_token", tokens=(1, 1)),
    family("no_tokens", tokens=(0, 3), reduction="sum"),
    family("many_tokens", tokens=(3, 701), width=3, time_limit=3),
    family("many_tokens_mean", "bf16", tokens=(3, 701), width=3, reduction="mean", time_limit=3),
    family("tokens_66000", "", "fp32", tokens=(2, 33000), width=2, time_limit=10),
    family("logits_1d", "", tokens=(), layouts=("vocab", "linear")),
    family("logits_2d", tokens=(19,)),
    family("logits_4d", tokens=(2, 3, 4)),
    family("square", "", tokens=(11, 11)),
    real("vocab_32000", 32000, "fp32 bf16"),
    real("vocab_50257", 50257, "fp16", offset=-1, targets="edges"),
    real("vocab_50257_uneven", 50257, "fp32", split="ragged", targets="edges", least_ranks=2),
    real("vocab_50257_padded", 50257, "bf16", padding="aligned", targets="edges"),
    real("vocab_128256_flat", 128256, "fp16", rows="flat"),
    real("vocab_128256_flat_tail", 128256, "fp32", rows="flat_tail"),
    real("vocab_151936_masked", 151936, "fp32", rows="masked_blocks"),
    real("vocab_262144", 262144, "bf16", targets="edges"),
    family("past_2_31", "", "", "bf16", tokens=(1, 7), width=32768, copies=9400, time_limit=10,
           layouts=("vocab",)),
]  # fmt: skip

MEMORY = [
    family("transposed", "fp32 bf16", memory="transposed"),
    family("class_major", memory="class_major"),
    family("sliced", memory="sliced"),
    family("stepped", "", memory="stepped"),
    family("shifted", memory="shifted", target_memory="shifted"),
    family("unaligned", memory="unaligned", target_memory="unaligned", upstream_memory="unaligned"),
    family("transposed_targets", target_memory="transposed"),
    family("stepped_targets", target_memory="stepped"),
    family("transposed_upstream", upstream_memory="transposed"),
    family("broadcast_upstream", upstream_memory="broadcast"),
    family("row_broadcast_upstream", "", upstream_memory="row_broadcast"),
]

MODES = [
    family("mean", reduction="mean"),
    family("sum", reduction="sum"),
    family("loss_scale", "fp16", upstream="large", scale=5.0),
    family("tiny_upstream", "", upstream="tiny"),
    family("no_grad", mode="no_grad"),
    family("frozen", mode="frozen"),
    family("autocast", "fp32 bf16", mode="autocast"),
    family("every_option", "fp32 bf16", options=EVERYTHING | WEIGH, ignored="some", reduction="mean",
           scale=3.0, optional=True, subgroups=True),
    family("per_token", reduction="none", subgroups=True),
]  # fmt: skip

OPTIONS = [
    family("temperature", options={"temperature": 0.7}, scale=3.0),
    family("temperature_hot", "", options={"temperature": 25.0}, scale=1000.0),
    family("options_off", options={"label_smoothing": 0.0, "temperature": 1.0, "z_loss": 0.0}, optional=True,
           scale=5.0),
]  # fmt: skip

SHARDS = [
    family("uneven", split="ragged", targets="edges", least_ranks=2),
    family("uneven_options", split="ragged", options=SMOOTH | WEIGH, ignored="some", reduction="mean",
           optional=True, needs=frozenset({"uneven"}), least_ranks=2),
    family("empty_first", split="empty_first", reduction="mean", least_ranks=2),
    family("empty_last", split="empty_last", offset=-1, least_ranks=2),
    family("padded", padding="few", targets="edges"),
    family("padded_shard", padding="shard", least_ranks=2),
    family("padded_far_down", "", padding="few", rows="negative", scale=math.inf),
]  # fmt: skip


def _mixed() -> list[Family]:
    """Every pair of these choices meets in some case, for faults that take two things at once."""
    # Spelled out, since any change here would move every row.
    options = {"label_smoothing": 0.1, "temperature": 0.7, "softcap": 8.0, "z_loss": 0.01, "bias": True}
    options |= {"class_weight": True}
    factors: dict[str, list[Any]] = {
        "dtype": ["fp32", "bf16", "fp16", "fp64"],
        "rows": ["normal", "edge_peak", "ties", "distant_maxima", "masked_columns", "masked_shard"],
        "scale": [1.0, 30.0, 1000.0],
        "offset": [0, 1, -1],
        "targets": ["random", "edges", "winner", "loser", "last_shard"],
        "ignored": [None, "some", "first_half"],
        "reduction": ["none", "mean", "sum"],
        "memory": ["plain", "leaf", "transposed", "sliced"],
        "split": ["even", "ragged"],
        "padding": [None, "few"],
        **{name: [None, value] for name, value in options.items()},
    }

    def allowed(row: dict[str, Any]) -> bool:
        # Smoothing makes the loss infinite on -inf columns, and libraries differ on whether a soft cap
        # lifts them, and on whether class weights cover the padding.
        lifts_mask = row["rows"].startswith("masked") and (row["label_smoothing"] or row["softcap"])
        return not lifts_mask and not (row["padding"] and row["class_weight"])

    mixed = []
    for index, row in enumerate(pairwise(factors, allowed)):
        dtype = row.pop("dtype")
        chosen = {name: value for name in options if (value := row.pop(name))}
        mixed.append(family(f"mixed_{index:02}", "", dtype, options=chosen, optional=True, **row))
    return mixed


FAMILIES = edition(1, *SCALES, *ROWS, *TARGETS, *SIZES, *MEMORY, *MODES, *OPTIONS, *SHARDS, *_mixed())
