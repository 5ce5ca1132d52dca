"""Test cases and usual faults of a softmax over the *candidates*: the classes that top-k or top-p sampling kept."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from conformance.losses.cases import table
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import HiddenStates, Values
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.problem import EVERY_DTYPE, Family, edition, family
from conformance.losses.cases.table import SOME_MEAN, WATCHED
from conformance.losses.cases.tensors import Inputs
from conformance.losses.options.candidates import PADDING

# Label smoothing is not here: it gives weight to classes that are left out, and so an infinite loss.
_OPTIONS = {"temperature": 0.7, "softcap": 8.0, "z_loss": 0.01, "bias": True, "class_weight": True}
_AWKWARD: dict[str, Any] = {"split": "ragged", "padding": "few", "ignored": "some"}


def fields(kind: str = "top_p", k: int = 6, **given: Any) -> dict[str, Any]:
    """Return keywords for ``family`` that give each token ``k`` candidates of this ``kind``. ``given`` adds others."""
    own = {"options": {"candidates": True} | given.pop("options", {}), "scale": 2.0, "optional": True}
    own |= {"needs": given.pop("needs", frozenset()) | {"candidates"}}
    return own | {"values": Values(candidates=kind, candidate_count=k)} | given


def _family(name: str, quick: str = "fp32", standard: str = "fp32 bf16", **given: Any) -> Family:
    given.setdefault("one_world", "quick")
    return family(f"candidates_{name}", quick, standard, **fields(**given))


def _spoiled(name: str, where: str, **given: Any) -> Family:
    return table.spoiled(f"candidates_{name}", where, "fp32", **fields(one_world="quick", **given))


FAMILIES = edition(
    3,
    _family("top_p", EVERY_DTYPE, EVERY_DTYPE, one_world=None, subgroups=True, tags=WATCHED),
    _family("top_k", kind="top_k", k=4, reduction="mean"),
    _family("random", kind="random", k=9, reduction="sum", one_world=None),
    _family("edges", kind="edges", targets="edges", one_world=None),
    _family("class_0", kind="random", targets="zero"),  # which padding that is clamped would match
    _family("last_class", kind="random", targets="same"),  # and padding that wraps round
    _family("1", k=1),
    _family("one_shard", "fp32 fp16", EVERY_DTYPE, kind="one_shard", offset=-1, one_world=None),
    _family("first_rank", kind="one_shard", targets="first_shard", least_ranks=2),
    _family("all", kind="top_k", k=100),  # more slots than classes
    # A maximum over the whole row makes every candidate's exponential 0, and a finite mask lets other classes in.
    _family("least_likely", kind="least_likely", targets="loser", scale=1000.0),
    _family("far_down", "fp32", "fp32 bf16 fp16", rows="negative", scale=float("inf"), kind="random"),
    _family("far_up", offset=1, kind="random"),
    _family("scale_30", "fp32 bf16", kind="random", scale=30.0, targets="loser"),
    _family("ties", rows="whole_numbers", kind="top_k", k=3),
    _family("trained", rows="trained", targets="winner"),
    _family("masked", rows="masked_columns", kind="random", k=12),
    _family("ignored", ignored="some", tags=WATCHED),
    _family("ignored_mean", "fp32 bf16", **SOME_MEAN),
    _family("ignored_all", ignored="all", reduction="sum"),
    _family("ignore_index", ignored="some", options={"ignore_index": -1}, needs=frozenset({"ignore_index"})),
    _family("temperature", "fp32 fp64", EVERY_DTYPE, options={"temperature": 0.7}, needs=frozenset({"temperature"})),
    _family("token_temperature", options={"temperature": True}, needs=frozenset({"token_temperature"}), **_AWKWARD),
    *(_family(f"options_{mode}", options=_OPTIONS, mode=mode, kind="edges", scale=5.0, one_world=None, **_AWKWARD)
      for mode in ("train", "no_grad")),
    _family("autocast", "bf16", mode="autocast"),
    _family("padded_shard", padding="shard", least_ranks=2, needs=frozenset({"padded"})),
    _family("empty_shard", split="empty_first", least_ranks=2, needs=frozenset({"uneven"})),
    _family("entropy_alone", only_output="entropy"),
    _family("log_probs_alone", only_output="log_probs"),
    _family("loss_scale", "fp16", "fp16", upstream="large"),
    _family("transposed", memory="transposed", target_memory="transposed"),
    _family("stepped", "", memory="stepped", target_memory="stepped"),
    _family("square", tokens=(6, 6), options={"temperature": True}),
    _family("one_token", tokens=(1, 1)),
    _family("no_tokens", tokens=(0, 3), reduction="sum"),
    _family("2d", "", tokens=(19,)),
    _family("1100", tokens=(2, 2), width=2100, kind="top_k", k=1100),
    _family("wide_ids", tokens=(2, 2), classes=70000, kind="random", k=64, targets="edges"),
    _family("long", tokens=(2, 2100), width=3, k=3, ignored="prompt", options={"temperature": True}, time_limit=5,
            long_skips_interpreter=True),
    *(_family(f"frozen_{name}", head="linear", frozen=frozenset({name})) for name in ("hidden", "weight")),
    _family("hidden_1000", head="linear", tokens=(3, 5), hidden=HiddenStates(1000)),
    _family("wide_weight", "", "bf16 fp16", head="linear", mode="autocast", dtypes={"weight": "fp32"}),
    # Every token adds to the same few rows of the weight's gradient.
    _family("accumulation", "bf16", head="linear", tokens=(2, 1024), width=4, rows="repeated", targets="same",
            upstream="unit", kind="top_k", k=3, time_limit=5, long_skips_interpreter=True),
    _spoiled("nan_at_the_target", "logits target nan", head="logits"),
    _spoiled("nan_ignored", "logits ignored nan", ignored="some"),
)  # fmt: skip


def hypotheses(case: Case) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that the loss takes its softmax over other classes than the candidates."""
    whole = case.without_option("candidates")
    yield FaultHypothesis("the softmax is over the whole vocabulary, not over the candidates", whole)
    for words, stand_in in (("class 0", 0), ("the last class", case.partition.classes - 1)):

        def change(given: Inputs, stand_in: int = stand_in) -> Inputs:
            ids = given.tensors["candidates"]
            return replace(given, tensors=given.tensors | {"candidates": torch.where(ids == PADDING, stand_in, ids)})

        yield FaultHypothesis(f"the candidates' padding, -1, is taken for {words}", case, inputs=change)
