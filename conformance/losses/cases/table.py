"""The test cases for every kind of loss. A *family* is a named case, with its dtypes at levels quick, standard, full.

A name is part of case ids, which users keep in baselines: add rows in a new ``edition``, and never change one.
"""

import math
from typing import Any

from conformance.losses.cases.choices import Tag
from conformance.losses.cases.covering import pairwise
from conformance.losses.cases.problem import EVERY_DTYPE, Family, also_at_quick, edition, family


def real(name: str, classes: int, standard: str, **fields: Any) -> Family:
    """Define a family with a real model's vocabulary size and few tokens, which runs from level standard on."""
    return family(name, "", standard, tokens=(2, 4), classes=classes, scale=3.0, **fields)


# The `device` check traces slowly, so it runs on one tagged family for each kind of branch that a loss has, chunked
# paths included.
WATCHED = frozenset({Tag.DEVICE})
SMOOTH = {"label_smoothing": 0.1}
WEIGH = {"class_weight": True}
CAP = {"softcap": 30.0}
EVERYTHING = SMOOTH | {"temperature": 0.7, "softcap": 8.0, "z_loss": 0.01, "bias": True}

SCALES = [
    family("unit_scale", EVERY_DTYPE, memory="leaf", tags={Tag.DEVICE_EVERY_DTYPE}),
    family("classic", tokens=(13, 17), rows="classic", scale=1000.0, reduction="mean", upstream="unit",
           subgroups=True, tags=WATCHED),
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
    family("masked_shard", "fp32 bf16", rows="masked_shard", tags=WATCHED),
    family("masked_shard_far_down", rows="masked_shard", offset=-1),
    family("masked_blocks", rows="masked_blocks", tokens=(2, 4), width=8300),
    family("lowest_columns", "", rows="lowest_columns", head="logits"),
]

TARGETS = [
    family("edge_targets", "fp32 bf16", targets="edges"),
    family("winning_targets", targets="winner", scale=5.0),
    family("losing_targets", targets="loser", scale=30.0),
    family("first_rank_targets", targets="first_shard", tags=WATCHED),
    family("last_rank_targets", "", targets="last_shard"),
    family("int32_targets", int32=True),
    family("ignored", ignored="some", tags=WATCHED),
    family("ignored_mean", "fp32 bf16", ignored="some", reduction="mean"),
    family("ignored_half", ignored="first_half", reduction="mean"),
    family("ignored_all", ignored="all", reduction="mean", tags=WATCHED),
    family("ignored_all_sum", "", ignored="all", reduction="sum"),
]

SIZES = [
    family("one_class_per_rank", width=1),
    family("width_64", "", width=64, targets="edges"),
    family("width_127", width=127, targets="edges"),
    family("width_129", width=129, rows="flat"),
    family("width_1023", "bf16", width=1023, targets="edges"),
    family("width_4097", "fp32 fp16", tokens=(2, 4), width=4097, targets="edges", tags=WATCHED),
    family("one_token", tokens=(1, 1)),
    family("no_tokens", tokens=(0, 3), reduction="sum", tags=WATCHED),
    family("many_tokens", tokens=(3, 701), width=3, time_limit=3, tags=WATCHED),
    family("many_tokens_mean", "bf16", tokens=(3, 701), width=3, reduction="mean", time_limit=3),
    family("tokens_66000", "", "fp32", tokens=(2, 33000), width=2, time_limit=10, tags=WATCHED),
    family("logits_1d", "", tokens=(), layouts=("vocab",)),
    family("logits_2d", tokens=(19,)),
    family("logits_4d", tokens=(2, 3, 4)),
    family("square", "", tokens=(11, 11)),
    real("vocab_32000", 32000, "fp32 bf16"),
    real("vocab_50257", 50257, "fp16", offset=-1, targets="edges"),
    real("vocab_50257_uneven", 50257, "fp32", split="ragged", targets="edges", least_ranks=2),
    real("vocab_50257_padded", 50257, "bf16", padding="aligned", targets="edges"),
    real("vocab_128256_flat", 128256, "fp16", rows="flat"),
    real("vocab_128256_flat_tail", 128256, "fp32", rows="flat_tail"),
    real("vocab_151936_masked", 151936, "fp32", rows="masked_blocks", tags=WATCHED),
    real("vocab_262144", 262144, "bf16", targets="edges"),
    family("past_2_31", "", "", "bf16", tokens=(1, 7), width=32768, copies=9400, time_limit=10,
           layouts=("vocab",), head="logits"),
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
    family("sum", reduction="sum", tags=WATCHED),
    family("loss_scale", "fp16", upstream="large", scale=5.0),
    family("tiny_upstream", "", upstream="tiny"),
    family("no_grad", mode="no_grad", tags=WATCHED),
    family("frozen", mode="frozen"),
    family("autocast", "fp32 bf16", mode="autocast"),
    family("every_option", "fp32 bf16", options=EVERYTHING | WEIGH, ignored="some", reduction="mean",
           scale=3.0, optional=True, subgroups=True, tags={Tag.DEVICE_EVERY_DTYPE, Tag.DEVICE_EVERY_WORLD}),
    family("per_token", reduction="none", subgroups=True),
]  # fmt: skip

OPTIONS = [
    family("temperature", options={"temperature": 0.7}, scale=3.0),
    family("temperature_hot", "", options={"temperature": 25.0}, scale=1000.0),
    family("options_off", options={"label_smoothing": 0.0, "temperature": 1.0, "z_loss": 0.0}, optional=True,
           scale=5.0),
]  # fmt: skip

SHARDS = [
    family("uneven", split="ragged", targets="edges", least_ranks=2, tags=WATCHED),
    family("uneven_options", split="ragged", options=SMOOTH | WEIGH, ignored="some", reduction="mean",
           optional=True, needs=frozenset({"uneven"}), least_ranks=2),
    family("empty_first", split="empty_first", reduction="mean", least_ranks=2, tags=WATCHED),
    family("empty_last", split="empty_last", offset=-1, least_ranks=2),
    family("padded", padding="few", targets="edges", tags=WATCHED),
    family("padded_shard", padding="shard", least_ranks=2),
    family("padded_far_down", "", padding="few", rows="negative", scale=math.inf),
]  # fmt: skip


def _mixed() -> list[Family]:
    """Build families that cover every allowed pair of the choices below, for faults that need two at once."""
    # Spelled out, since any change here would change every released mixed_NN case.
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
        # makes them finite, and on whether class weights cover the padding.
        lifts_mask = row["rows"].startswith("masked") and (row["label_smoothing"] or row["softcap"])
        return not lifts_mask and not (row["padding"] and row["class_weight"])

    mixed = []
    for index, row in enumerate(pairwise(factors, allowed)):
        dtype = row.pop("dtype")
        chosen = {name: value for name in options if (value := row.pop(name))}
        mixed.append(family(f"mixed_{index:02}", "", dtype, options=chosen, optional=True, **row))
    return mixed


def spoiled(name: str, where: str, quick: str = "", standard: str = "fp32 bf16", **fields: Any) -> Family:
    """Define a family with a non-finite input. ``where`` is "<input> <place> <value>"; see ``non_finite.plant``."""
    fields.setdefault("upstream", "positive")
    return family(name, quick, standard, non_finite=tuple(where.split()), **fields)


SOME_MEAN: dict[str, Any] = {"ignored": "some", "reduction": "mean"}

NON_FINITE = [
    spoiled("nan_logits", "logits edges nan", "fp32", "fp32 bf16 fp16"),
    spoiled("nan_logit_mean", "logits one nan", reduction="mean"),
    spoiled("nan_logit_sum", "logits one nan", reduction="sum", ignored="some", optional=True),
    spoiled("nan_logits_options", "logits edges nan", options=EVERYTHING | WEIGH, optional=True),
    spoiled("nan_logits_far_down", "logits edges nan", rows="distant_maxima"),
    spoiled("nan_logits_wide", "logits edges nan", tokens=(2, 8), width=8300),
    spoiled("nan_in_a_masked_shard", "logits edges nan", rows="masked_shard", head="logits"),
    spoiled("nan_at_the_target", "logits target nan", head="logits"),
    spoiled("nan_rows", "logits rows nan"),
    spoiled("inf_logits", "logits edges inf", "", "fp32 fp16"),
    spoiled("inf_logit_mean", "logits one inf", "", "fp32 fp16", reduction="mean"),
    spoiled("inf_at_the_target", "logits target inf", "", "fp32 fp16", head="logits"),
    spoiled("minus_inf_at_the_target", "logits target -inf", head="logits"),
    spoiled("minus_inf_at_the_target_mean", "logits target -inf", reduction="mean", head="logits"),
    spoiled("minus_inf_rows", "logits rows -inf", head="logits"),
    spoiled("nan_ignored", "logits ignored nan", ignored="some"),
    spoiled("nan_ignored_sum", "logits ignored nan", "fp32", ignored="some", reduction="sum"),
    spoiled("nan_ignored_options", "logits ignored nan", options=EVERYTHING | WEIGH, optional=True, **SOME_MEAN),
    spoiled("inf_ignored_mean", "logits ignored inf", "", "fp32 fp16", **SOME_MEAN),
    spoiled("minus_inf_ignored_mean", "logits ignored -inf", **SOME_MEAN),
    spoiled("nan_padding", "logits padding nan", padding="few"),
    spoiled("minus_inf_padding", "logits padding -inf", padding="few", options=SMOOTH, optional=True,
            needs=frozenset({"padded"}), head="logits"),
    spoiled("nan_upstream", "upstream edges nan"),
    spoiled("nan_upstream_mean", "upstream edges nan", reduction="mean"),
    spoiled("inf_upstream", "upstream edges inf", "", "fp32 fp16"),
    spoiled("overflow", "upstream edges overflow", "fp16", "fp16 fp32", targets="loser"),
    spoiled("overflow_sum", "upstream edges overflow", "", "fp16", targets="loser", reduction="sum"),
]  # fmt: skip

_LONG: dict[str, Any] = {"width": 3, "optional": True, "time_limit": 5}
REAL_SIZES = [
    family("long_first_axis", "fp32", "fp32 bf16", tokens=(1024, 2), ignored="prompt", reduction="mean",
           one_world="quick", **_LONG),
    family("long_first_axis_tail", "", "fp32", tokens=(4104, 1), ignored="tail", reduction="sum", **_LONG),
    family("long_first_axis_turns", "", "fp32", tokens=(2064, 2), ignored="turns", **_LONG),
    family("long_second_axis", "", "fp32 fp16", tokens=(1, 4104), ignored="prompt", reduction="mean", **_LONG),
    family("long_second_axis_turns", "", "fp32", tokens=(2, 8200), ignored="turns", **_LONG),
    family("long_options", "", "fp32 bf16", tokens=(3, 1400), ignored="turns", reduction="mean",
           options=EVERYTHING | WEIGH, **_LONG),
    family("long_token_temperature", "", "fp32", tokens=(3, 1400), options={"temperature": True}, width=3,
           time_limit=5),
    family("long_uneven", "", "fp32", tokens=(1030, 3), split="ragged", ignored="tail", reduction="mean",
           least_ranks=2, needs=frozenset({"uneven"}), **_LONG),
    family("long_transposed", "", "fp32", tokens=(70, 65), memory="transposed", target_memory="transposed", **_LONG),
    family("long_loss_scale", "", "fp16", tokens=(64, 64), width=32, scale=0.5, reduction="mean", upstream="scaled",
           time_limit=5),
    family("sum_past_fp16", "", "fp16", tokens=(128, 128), classes=128, reduction="mean", scale=0.01, time_limit=10),
    family("wide_options", "", "fp32 bf16", tokens=(2, 4), classes=50257, padding="aligned", scale=3.0, targets="edges",
           options=EVERYTHING, optional=True, **SOME_MEAN),
    family("wide_class_weights", "", "fp32", tokens=(2, 4), classes=70000, targets="edges", options=SMOOTH | WEIGH,
           optional=True, needs=frozenset({"class_weight"}), reduction="mean"),
    family("long_and_wide", "", "fp32", tokens=(1, 7), copies=168, classes=16500, scale=3.0, targets="edges",
           time_limit=10, one_world="standard"),
    # Its shards lie on both sides of a power of two, so a chunk size that comes from a shard's width differs by rank.
    family("long_wide_and_uneven", "", "fp32", "fp32", tokens=(1, 7), copies=168, width=8192, split="ragged",
           reduction="mean", least_ranks=2, time_limit=10, one_world="standard"),
    family("tokens_4_million", "", "", "fp32", tokens=(1, 65), copies=65520, width=2, rows="zeros", reduction="mean",
           time_limit=10, head="logits"),
]  # fmt: skip

TRAINING_VALUES = [
    *(family(f"upstream_{kind}", "", "fp32", upstream=kind, scale=3.0) for kind in (
        "unit", "negative", "zero", "constant", "mask", "sparse", "wide", "nearly_unit", "unit_at_the_ends",
        "zero_at_the_ends", "centred",
    )),
    *(family(f"upstream_{kind}_{reduction}", "", "fp32", upstream=kind, reduction=reduction, ignored="some",
             optional=True)
      for kind in ("unit", "negative", "zero", "tiny", "nearly_unit") for reduction in ("mean", "sum")),
    *(family(f"upstream_minute_{reduction}", "", "fp32 bf16", "fp32 bf16 fp64", upstream="minute", reduction=reduction)
      for reduction in ("none", "mean")),
    *(family(f"ignored_{kind}", "", "fp32", ignored=kind, reduction="mean")
      for kind in ("tail", "all_but_the_last", "only_the_last", "turns")),
    *(family(f"{kind}_targets", "", "fp32", targets=kind, reduction="mean")
      for kind in ("same", "zero", "frequent", "ascending")),
    family("ignored_all_per_token", "", "fp32", ignored="all"),
    family("trained", "", "fp32 bf16", rows="trained", targets="winner"),
    family("trained_mean", "", "fp32 bf16", rows="trained", targets="winner", reduction="mean"),
    family("untrained", "", "fp32 bf16", scale=0.01, reduction="mean"),
    family("zero_logits", "", "fp32", rows="zeros", reduction="mean"),
    family("whole_numbers", "", "fp32", rows="whole_numbers"),
    family("shifted_by_decades", "fp32", "fp32", "fp32", rows="decades", one_world="standard"),
    family("inference", "", "fp32 bf16", mode="inference", options=EVERYTHING | WEIGH, optional=True, **SOME_MEAN),
    family("temperature_cold", "", "fp32 bf16", options={"temperature": 0.01}),
    family("temperature_cold_far_up", "", "fp32 fp16", options={"temperature": 0.05}, offset=1),
    family("temperature_near_1", "", "fp32", options={"temperature": 1.001}, scale=3.0),
    family("temperature_1000", "", "fp32 bf16", options={"temperature": 1000.0}, scale=30.0),
]  # fmt: skip

_RELEASED = [
    *edition(1, *SCALES, *ROWS, *TARGETS, *SIZES, *MEMORY, *MODES, *OPTIONS, *SHARDS, *_mixed(), slow_network=False),
    *edition(2, *NON_FINITE, *REAL_SIZES, *TRAINING_VALUES),
    # This one runs at no level: `conformance fuzz` makes its problems by changing it.
    *edition(2, family("fuzz", "", "", "", subgroups=True)),
]

# Level quick has one case of each kind, for every operation and layout.
_ONCE: dict[str, Any] = {"optional": True, "one_world": "quick"}
_MANY_TOKENS: dict[str, Any] = {"long_skips_interpreter": True, "time_limit": 5}
_SHAPES: list[tuple[str, str, tuple[int, int], dict[str, Any]]] = [
    ("square", "fp32", (11, 11), {}),
    ("one_row", "fp64", (1, 7), {}),
    ("one_position", "fp32", (5, 1), {}),
    ("transposed", "fp32", (5, 7), {"memory": "transposed", "target_memory": "transposed"}),
    ("past_8192", "fp32", (2, 4150), {"width": 2, **_MANY_TOKENS}),
]
EVERY_KIND = [
    # Each token has its own temperature, mask and upstream gradient, so a chunk that reads another's is wrong.
    family("long_per_token", "fp32", "fp32 bf16", tokens=(2, 1100), width=3, ignored="turns", scale=2.0,
           options={"temperature": True}, **_MANY_TOKENS, **_ONCE),
    # A count in the input's dtype overflows, and makes the mean 0. PyTorch's own sum overflows too, so its mean is not
    # finite and excuses no wrong number. Its gradient is 0, and would excuse any, so there is no backward.
    family("count_overflow", "fp16", "fp16", "fp16", tokens=(2, 33000), width=2, scale=4.0, ignored="only_the_last",
           reduction="mean", mode="no_grad", time_limit=10, long_skips_interpreter=True, optional=True,
           one_world="full"),
    family("count_of_257", "fp32", "fp32 bf16", tokens=(2, 129), width=2, ignored="only_the_last", reduction="mean",
           **_ONCE),
    # Class ids past what 16 bits hold.
    family("wide_ids", "fp32", "fp32 bf16", tokens=(2, 2), classes=70000, targets="edges", scale=3.0, ignored="some",
           options={"temperature": 0.8}, **_ONCE),
    family("precision", "bf16", "bf16", "bf16", scale=8.0, options={"temperature": 0.9}, tags={Tag.PRECISION},
           optional=True, one_world="full"),
    family("sum_with_options", "fp32", "fp32", options=EVERYTHING | WEIGH, ignored="some", reduction="sum", scale=3.0,
           **_ONCE),
    family("evaluation", "fp32", "fp32", options=EVERYTHING | WEIGH, mode="no_grad", scale=3.0, **SOME_MEAN, **_ONCE),
    # A loss often has a separate path for each mode, which must know of all that the main one does.
    *(family(f"{mode}_on_awkward_shards", "fp32", "fp32", mode=mode, split="ragged", padding="few", ignored="some",
             options=EVERYTHING | {"temperature": temperature}, scale=3.0, targets="edges", **_ONCE)
      for mode, temperature in (("no_grad", True), ("frozen", 0.7), ("train", True))),
    family("fp16_on_awkward_shards", "fp16", "fp16", "fp16", split="ragged", padding="few", ignored="some",
           options=EVERYTHING, scale=3.0, **_ONCE),
    # In fp64 a cast makes no copy, so an in-place op reaches the input; and an epsilon or a cut-off of 1e-12 shows.
    family("fp64_options", "fp64", "fp64", "fp64", options={"temperature": 0.7}, padding="few", scale=6.0, **SOME_MEAN,
           **_ONCE),
    # Thousands of tiny probabilities that add up, in shards that every block size divides.
    family("wide_tail", "fp32", "fp32 bf16", rows="flat_tail", tokens=(1, 4), width=8192, **_ONCE),
    # Shapes on which a squeeze, a transpose or a broadcast goes wrong without an error; then a last, partial chunk.
    *(family(f"{name}_per_token", dtype, dtype, tokens=tokens, ignored="prompt", options={"temperature": True},
             scale=2.0, **fields, **_ONCE)
      for name, dtype, tokens, fields in _SHAPES),
    # Tokens, and whole sequences, whose loss is 0 still count in a mean.
    family("certain_mean", "fp32", "fp32 bf16", rows="certain", targets="winner", reduction="mean", **_ONCE),
    family("masked_on_awkward_shards", "fp32", "fp32", rows="masked_columns", split="ragged", padding="few",
           options={"temperature": 0.7}, **SOME_MEAN, **_ONCE),
    *also_at_quick(_RELEASED, inference="fp32", temperature_cold="fp32", temperature_hot="fp32", trained="fp32",
                   lowest_columns="bf16", upstream_minute_none="fp32", ignored_all_sum="fp32",
                   ignored_all_but_the_last="fp32", minus_inf_ignored_mean="fp32", nan_padding="fp32",
                   padded_far_down="fp32", upstream_centred="fp32"),
]  # fmt: skip

FAMILIES = [*_RELEASED, *edition(3, *EVERY_KIND)]
