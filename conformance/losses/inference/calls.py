"""The ways to call a function that its signature allows, ordered from the most likely to the least.

Each is a ``Reading``: a guess at what to pass for each parameter. A parameter's hint is the role its name suggests.
"""

import heapq
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from conformance.losses.inference.candidate import Candidate, Parameter
from conformance.losses.inference.reading import OFF, Reading
from conformance.losses.operations import OPERATIONS

MOST_CALLS = 200
GROUPS = ("group", "tp", "sp", "dp")
SHARD = dict.fromkeys(GROUPS, "shard.group") | {
    n: f"shard.{n}" for n in ("mesh", "start", "stop", "total", "rank", "world_size")
}
OPTIONS = (*OFF, "class_weight", "token_weight", "softcap", "bias", "top_k", "reduction", "num_tokens", "cu_seqlens")
# Each kind of loss: its operation, its layout, and a map from each input tensor to the hint expected of its parameter.
_KINDS = [
    ("cross_entropy", "vocab", {"logits": "logits", "target": "target"}),
    ("cross_entropy", "linear", {"hidden": "hidden", "weight": "weight", "target": "target"}),
    ("distillation", "vocab", {"student": "logits", "teacher": "teacher"}),
    ("cross_entropy", "vocab", {"logits": "logits"}),
    (
        "top_k_distillation",
        "vocab",
        {"student": "logits", "teacher_log_probs": "teacher", "teacher_ids": "teacher_ids"},
    ),
    ("distillation", "linear", {name: name for name in ("hidden", "weight", "teacher_hidden", "teacher_weight")}),
    ("cross_entropy", "linear", {"hidden": "hidden", "weight": "weight"}),
]
_TENSORS = {hint for *_, tensors in _KINDS for hint in tensors.values()}
# The values to try for a required parameter whose name gives no hint, by its annotated type.
_FILLERS = {
    "bool": ("False", "True"),
    "float": ("1.0", "0.0"),
    "int": ("shard.start", "shard.total", "128"),
    "": ("shard.group", "shard.start", "shard.total", "None", "1.0", "128"),
}


def likeliest(candidate: Candidate) -> list[tuple[float, Reading]]:
    """Return up to ``MOST_CALLS`` pairs of (cost, reading), the cheapest first.

    The cost grows with each assumption of the reading that the parameter names do not support.
    """
    plain = heapq.nsmallest(MOST_CALLS, _assignments(candidate), key=lambda each: each[0])
    every = [(cost + more, varied) for cost, reading in plain for more, varied in _variants(reading)]
    return sorted(every, key=lambda each: each[0])[:MOST_CALLS]


def _assignments(candidate: Candidate) -> Iterator[tuple[float, Reading]]:
    """Yield (cost, reading) for each way to assign the input tensors of each kind of loss to parameters."""
    free = [each for each in candidate.call if each.hint in (None, *_TENSORS) and each.default in (None, "None")]
    free = [each for each in free if not _kind(each)][:6]
    for order, (operation, layout, tensors) in enumerate(_KINDS):
        for chosen in itertools.permutations(free, len(tensors)):
            pairs = list(zip(chosen, tensors.values(), strict=True))
            cost = order / 10 + sum(0 if each.hint == hint else 1 if each.hint is None else 3 for each, hint in pairs)
            cost += sum(
                free.index(each) / 100 * -place + 2 * (each.default is not None and each.hint != hint)
                for place, (each, hint) in enumerate(pairs)
            )
            cost += sum(free.index(each) for each in chosen) / 10
            named = {each.name: name for each, name in zip(chosen, tensors, strict=True)}
            for more, reading in _completed(Reading(candidate, operation, layout, named, {})):
                yield cost + more, reading


def _completed(reading: Reading) -> Iterator[tuple[float, Reading]]:
    """Yield (added cost, reading) for each way to fill in the parameters that ``reading`` has not assigned.

    A parameter is filled in if it is required, or if its name shows its role.
    """
    tensors, values, options, unknown, cost = dict(reading.tensors), {}, dict[str, str](), [], 0.0
    others = [each for each in reading.candidate.parameters if each.name not in tensors]
    needs_whole_batch = any(each.hint in ("num_tokens", "cu_seqlens") for each in others)
    entropy_or_loss = reading.operation == "cross_entropy"
    layout = "batch" if needs_whole_batch and entropy_or_loss and reading.layout == "vocab" else reading.layout
    usable = {"reduction", *OPERATIONS[reading.operation].features}
    if layout == "batch":
        usable = (usable | {"num_tokens", "cu_seqlens"}) - {"bias"}
    supports = frozenset[str]()
    for each in others:
        hint = "class_weight" if each.hint == "weight" and each.default == "None" else each.hint
        if hint in SHARD and not (hint == "total" and each.default is not None and "tp" not in values):
            values[each.name] = SHARD[hint]
        elif hint in OPTIONS and hint in usable and hint not in options.values():
            options[each.name] = hint
        elif not entropy_or_loss and hint in ("mask", "target") and "mask" not in supports:
            tensors[each.name] = "mask" if hint == "mask" else "torch.where(mask, 0, -100)"
            supports = frozenset({"mask"})
        elif hint == "mask" and each.default is None and "target" in tensors.values():
            tensors = {
                name: "target.masked_fill(target == -100, 0)" if t == "target" else t for name, t in tensors.items()
            }
            tensors[each.name], supports = "(target != -100)", frozenset({"ignore_index"})
        elif hint in OFF and (each.default is None or hint == "ignore_index"):
            values[each.name] = OFF[hint]
        elif each.default is None:
            unknown.append(each)
            cost += 4 if hint in _TENSORS or "Tensor" in each.annotation else 0.6
    conventions = {"ignore_index": "-100"} if "ignore_index" in supports else {}
    made = replace(reading, layout=layout, tensors=tensors, options=options, supports=supports, conventions=conventions)
    for fillers in itertools.islice(itertools.product(*(enumerate(_fillers(each)) for each in unknown)), 300):
        filled = {each.name: filler for each, (_, filler) in zip(unknown, fillers, strict=True)}
        yield cost + sum(place for place, _ in fillers) / 5, replace(made, values=values | filled)


def guessed_tensors(reading: Reading) -> list[str]:
    """Return the names of the required parameters that look like tensors, but get no tensor from ``reading``."""
    guessed = (each for each in reading.candidate.call if each.default is None and each.name in reading.values)
    return [each.name for each in guessed if each.hint in _TENSORS or "Tensor" in each.annotation]


def _kind(parameter: Parameter) -> str:
    """Return "bool", "float" or "int" if the parameter is annotated as that scalar type, and otherwise ""."""
    if "Tensor" in parameter.annotation:
        return ""
    return next((kind for kind in ("bool", "float", "int") if re.search(rf"\b{kind}\b", parameter.annotation)), "")


def _fillers(parameter: Parameter) -> tuple[str, ...]:
    """Return the values to try, as source, for a required parameter whose role is unknown."""
    if re.search("chunk|block|tile", parameter.name):
        return ("4",) if parameter.hint == "chunks" else ("128",)
    return ("None",) if parameter.hint else _FILLERS[_kind(parameter)]


def _variants(reading: Reading) -> Iterator[tuple[float, Reading]]:
    """Yield (added cost, reading) for each form in which the function may expect its tensors, DTensors included."""
    forms = {"as they come": 0.0, "as rows": 0.5, "with the positions first": 1.5}
    forms |= {} if reading.layout == "linear" else {"with the classes second": 1.0, "as a list of chunks": 1.2}
    halves = {each.name: "2" for each in reading.candidate.parameters if each.hint == "chunks"}
    for form, cost in forms.items():
        formed = replace(reading, form=form, values={**reading.values, **(halves if "chunks" in form else {})})
        yield cost, formed
        if reading.layout == "linear":
            transposed = {name: f"{text}.T" for name, text in reading.tensors.items() if "weight" in text}
            yield cost + 0.7, replace(formed, tensors={**reading.tensors, **transposed})
    if (reading.operation, reading.layout) == ("cross_entropy", "vocab"):
        expects_dtensors = any(
            "mesh" in each.name or "DTensor" in each.annotation for each in reading.candidate.parameters
        )
        yield (-0.1 if expects_dtensors else 1.3), replace(reading, layout="mesh")
        yield (0.0 if expects_dtensors else 1.4), replace(reading, layout="mesh", form="with a local target")
