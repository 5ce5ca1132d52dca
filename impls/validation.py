"""``validate=True``: one more collective, which checks that all ranks were called alike."""

import json
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from impls.groups import Groups, all_gather
from impls.library import Op
from impls.options import DIVERGENCES, Options

# One size on every rank, whatever its arguments: collectives of unequal sizes are undefined.
_MESSAGE_BYTES = 4096
# The options that may differ between ranks, and those that are compared in the form that a caller knows.
_LEFT_OUT = ("vocab_start", "backend", "temperature", "token_temperature", "divergence")
_SHARED = [(index, name) for index, name in enumerate(Options._fields) if name not in _LEFT_OUT]


def agree(facts: dict[str, Any], options: Options, groups: Groups, target: Tensor) -> Tensor:
    """Raise on every rank if the facts or the options differ between ranks, or if any has called ``refuse``.

    Returns the target for the loss to go on with, so that a compiler can neither drop nor delay this.
    """
    if not groups:
        return target
    facts = facts | {name: options[index] for index, name in _SHARED} | {"divergence": DIVERGENCES[options.divergence]}
    return validated(all_gather(_describe(facts, target.device), groups), target)


def refuse(error: Exception, groups: Groups, like: object) -> None:
    """In place of ``agree``, on a rank whose own checks have failed: raise on every rank."""
    # While compiling, the error stops the trace. Without fullgraph, the call is then made again eagerly.
    if groups and isinstance(like, Tensor) and not torch.compiler.is_compiling():
        message = _encode({"error": str(error)[:300], "type": type(error).__name__}, like.device)
        _raise_unless_alike(all_gather(message, groups))


def _describe(facts: dict[str, Any], device: torch.device) -> Tensor:
    """Under a compiler, numbers and tensors are known only at run time: they travel beside a template."""
    lines, numbers, tensors = [], [], []

    def field(value: Any) -> str:
        if isinstance(value, Tensor):
            tensors.append(value.detach())
            return f"values with checksum {{tensors[{len(tensors) - 1}]}}"
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            numbers.append(value)
            return f"{{numbers[{len(numbers) - 1}]}}"
        return "[" + ", ".join([field(each) for each in value]) + "]" if isinstance(value, list) else str(value)

    for name, value in facts.items():
        lines.append(f"{name}={field(value)}")
    return facts_message("\n".join(lines), numbers, tensors, device)


@Op
def facts_message(template: str, numbers: list[Number], tensors: list[Tensor], device: torch.device) -> Tensor:
    checksums = [f"{zlib.crc32(tensor.double().cpu().resolve_neg().numpy().tobytes()):08x}" for tensor in tensors]
    text = template.format(numbers=[str(number).removesuffix(".0") for number in numbers], tensors=checksums)
    return _encode(dict(line.split("=", 1) for line in text.splitlines()), device)


@facts_message.register_fake
def _(template: str, numbers: list[Number], tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.empty(_MESSAGE_BYTES, dtype=torch.uint8, device=device)


@Op
def validated(messages: Tensor, target: Tensor) -> Tensor:
    _raise_unless_alike(messages)
    return target.clone(memory_format=torch.contiguous_format)


@validated.register_fake
def _(messages: Tensor, target: Tensor) -> Tensor:
    return target.new_empty(target.shape)


def _encode(facts: dict[str, str], device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(facts).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8).to(device)


def _raise_unless_alike(messages: Tensor) -> None:
    ranks = [json.loads(bytes(message)) for message in messages.view(-1, _MESSAGE_BYTES).tolist()]
    for rank, theirs in enumerate(ranks):
        if "error" in theirs:
            kind = TypeError if theirs["type"] == "TypeError" else ValueError
            raise kind(f"on rank {rank}: {theirs['error']}")
    for rank, theirs in enumerate(ranks):
        for name, value in ranks[0].items():
            if theirs[name] != value:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {value} on rank 0, {theirs[name]} on rank {rank}"
                )
