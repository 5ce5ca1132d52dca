"""Insert NaN and infinities into a case's inputs, to check that a loss propagates whatever PyTorch propagates."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import PER_LOGIT, Axis, Inputs, Spec

OVERFLOW = 2.0**17  # a loss scale under which fp16 gradients overflow


@dataclass(frozen=True)
class Planted:
    """The inputs of a case after a non-finite value was inserted."""

    given: Inputs  # what the loss under test receives
    meant: Inputs  # what the reference receives: clean, if only ignored tokens or padding were changed
    tokens: Tensor  # bool, for each token: whether its gradient may be non-finite


def plant(case: Case, specs: dict[str, Spec], clean: Inputs) -> Planted:
    """Return copies of ``clean`` with a value inserted, as ``problem.non_finite = (input, place, value)`` asks.

    The input is "logits" (the first positional input), "upstream", or any other's name. The places are:

    - "edges": some tokens, each at the next shard edge; in an input that has no tokens, its last element
    - "one": one element of one token
    - "target": some tokens, at the target's column
    - "rows": the whole of some tokens
    - "ignored", "padding": all ignored tokens, or all padding columns; neither may affect the loss
    - "blank": all ignored tokens of a teacher, which may affect neither the loss nor any gradient
    """
    assert case.problem.non_finite is not None
    name, place, text = case.problem.non_finite
    value = OVERFLOW if text == "overflow" else float(text)
    chosen = _tokens(clean.kept, place)
    if name == "upstream":
        upstream = {key: _in_upstream(each.double(), chosen, value) for key, each in clean.upstream.items()}
        given = replace(clean, upstream=upstream)
        scalar = any(each.ndim == 0 for each in upstream.values())
        return Planted(given, given, chosen | scalar)
    spec = next(iter(specs.values())) if name == "logits" else specs[name]
    if place == "padding" and Axis.CLASSES not in spec.axes:
        spec = next(each for each in specs.values() if Axis.CLASSES in each.axes)
    tensor = clean.tensors[spec.name].clone()
    if place == "blank":
        tensor[~clean.kept] = 0 if case.conventions["teacher"] == "probs" and spec.axes == PER_LOGIT else value
        return Planted(replace(clean, tensors=clean.tensors | {spec.name: tensor}), clean, torch.zeros_like(chosen))
    _write(case, spec, tensor, place, chosen, clean.ids, value)
    given = replace(clean, tensors=clean.tensors | {spec.name: tensor})
    spared = place in ("ignored", "padding")
    return Planted(given, clean if spared else given, chosen | (place == "padding" or not spec.has_tokens))


def _tokens(kept: Tensor, place: str) -> Tensor:
    """Return a bool mask of the tokens to corrupt: the ignored ones, one of the others, or every second of those."""
    if place == "ignored":
        return ~kept
    among_kept = kept.reshape(-1).cumsum(0).reshape(kept.shape)
    return kept & (among_kept == math.ceil(kept.sum() * 0.7) if place == "one" else (among_kept % 2 == 1))


def _in_upstream(upstream: Tensor, chosen: Tensor, value: float) -> Tensor:
    return upstream.masked_fill(chosen, value) if upstream.ndim else torch.full_like(upstream, value)


def _write(
    case: Case, spec: Spec, tensor: Tensor, place: str, chosen: Tensor, ids: Tensor | None, value: float
) -> None:
    """Write ``value`` into ``tensor`` in place, at ``place`` (see ``plant``) of the ``chosen`` tokens."""
    classes = case.partition.classes
    if place == "padding":
        tensor.movedim(-1 if spec.has_tokens else 0, 0)[classes:] = value
    elif not spec.has_tokens:
        # A class that is some token's target, since a class weight counts nowhere else.
        tensor[int(ids[chosen].max()) if ids is not None and chosen.any() else classes - 1, ...].view(-1)[-1] = value
    elif place in ("rows", "ignored") or len(spec.axes) == 1:
        tensor[chosen] = value
    else:
        rows = chosen.reshape(-1).nonzero()[:, 0]
        edges = [
            min(max(edge - back, 0), classes - 1) for edge in reversed(case.partition.class_edges) for back in (1, 0)
        ]
        columns = torch.tensor(edges if spec.axes == PER_LOGIT else [tensor.shape[-1] - 1, 0])
        columns = columns[torch.arange(len(rows)) % len(columns)]
        if place == "target" and spec.axes == PER_LOGIT and ids is not None:
            columns = ids.reshape(-1)[rows]
        tensor.view(-1, tensor.shape[-1])[rows, columns] = value
