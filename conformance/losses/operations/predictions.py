"""``return_predictions``: each token's likeliest class, the lowest of any that tie, or -1 if the token is ignored."""

from typing import Any

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, edition, family
from conformance.losses.cases.table import EVERYTHING, SOME_MEAN, WATCHED
from conformance.losses.cases.tensors import Inputs
from conformance.losses.operations import sampled, token_weights
from conformance.losses.tolerances.expected import Expected
from conformance.losses.tolerances.softmax import Softmax

OPTION, IGNORED = "return_predictions", -1


def fields(**given: Any) -> dict[str, Any]:
    """Return keywords for ``family`` that ask for the predictions. ``given`` adds others."""
    own = {"options": given.pop("options", {}) | {OPTION: True}, "needs": given.pop("needs", frozenset()) | {OPTION}}
    return own | {"optional": True} | given


def _family(name: str, quick: str = "fp32", standard: str = "fp32 bf16", **given: Any) -> Family:
    return family(f"predictions_{name}", quick, standard, **fields(**{"one_world": "quick"} | given))


FAMILIES = edition(
    4,
    _family("ignored", "fp32 bf16", "fp32 bf16 fp16 fp64", one_world=None, subgroups=True, tags=WATCHED, **SOME_MEAN),
    _family("ties", rows="ties", split="ragged", one_world=None),
    _family("far_down", offset=-1, padding="few"),  # below a maximum that starts at 0, and below the padding
    _family(
        "wide", "fp32 bf16", tokens=(2, 4), width=4500, rows="ties"
    ),  # across a kernel's blocks, at ids that bf16 cannot hold
    _family("options", options=EVERYTHING, scale=3.0, ignored="some"),
    _family("ignored_class_0", options={"ignore_index": 0}, ignored="some"),
    _family("weighted", **token_weights.fields(**SOME_MEAN)),  # a token of weight 0 still has one
    _family("candidates", **sampled.fields(kind="random", ignored="some", rows="whole_numbers")),
    _family("flat", "", rows="flat"),
    _family("masked", "", rows="masked_shard"),
    _family("edges", "", rows="edge_peak", split="empty_first"),
    _family("no_grad", "", mode="no_grad", **SOME_MEAN),
    _family("saturated", "", options={"softcap": 5.0}, scale=100.0),
    _family("long", "", "fp32", tokens=(3, 701), width=3, **SOME_MEAN),
    _family("high_ids", "", tokens=(2, 4), classes=70000, rows="edge_peak"),
)


def expect(case: Case, inputs: Inputs, uncapped: Tensor, softmax: Softmax) -> Expected:
    """Accept each class that rounding could make the likeliest, unless a lower one has exactly the same logit.

    ``uncapped`` is ``[tokens, classes]``: the logits with any bias, which order the classes even where a cap is flat.
    """
    error, kept = softmax.log_p_error.nan_to_num(0, 0), inputs.kept.reshape(-1)
    could_lead = softmax.log_p + error >= (softmax.log_p - error).amax(1, keepdim=True)
    in_order, classes = uncapped.sort(dim=1, stable=True)
    repeats = torch.zeros_like(could_lead).scatter_(1, classes[:, 1:], in_order[:, 1:] == in_order[:, :-1])
    accepted = (could_lead & ~repeats & kept[:, None]).view(*case.tokens, uncapped.shape[1])
    lowest = uncapped.argmax(1)
    highest = uncapped.shape[1] - 1 - uncapped.flip(1).argmax(1)
    edges = torch.tensor(case.partition.class_edges)
    local = lowest - edges[torch.bucketize(lowest, edges, right=True) - 1]
    faults = {
        "an ignored token's prediction is its likeliest class, not -1": lowest,
        "of classes that tie, it predicts the highest and not the lowest": highest.where(kept, IGNORED),
        "its predictions are local class ids, but must be global: add shard.start": local.where(kept, IGNORED),
    }
    value = lowest.where(kept, IGNORED).double().view(case.tokens)
    usual_faults = {words: ids.view(case.tokens) for words, ids in faults.items()}
    return Expected(value, torch.full_like(value, 0.5), accepted=accepted, usual_faults=usual_faults)
