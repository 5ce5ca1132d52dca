"""``validate=True``: one more all-gather, which compares all ranks' arguments by name, and their shapes too."""

import itertools
import json
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from impls._core.groups import Groups, all_gather, rank_and_size
from impls.kernels.library import Op
from impls.kernels.options import DIVERGENCES, Options

Facts = dict[str, Any]  # values that must match across ranks, by their names in an error message

# One size on every rank, whatever its arguments: collectives of unequal sizes are undefined.
_MESSAGE_BYTES = 4096
# The options that must match, but for those that are compared in the form that a caller knows.
_SHARED = (
    *("class_weight", "label_smoothing", "softcap", "z_loss", "beta", "ignore_index", "vocab_size"),
    *("ignores", "with_entropy", "with_predictions", "reduction"),
)


def encode_facts(parts: list[tuple[Facts, Groups]], options: Options, device: torch.device) -> tuple[Tensor, list[int]]:
    """Return this rank's arguments encoded for the all-gather, and for each value how many ranks must share it.

    Each part has values by name, and the groups over which they must match. Those must be the last of the groups that
    all-gather. The values in ``options`` are appended, and must match on all ranks.
    """
    facts = {name: value for part, _ in parts for name, value in part.items()}
    facts |= {name: getattr(options, name) for name in _SHARED} | {"divergence": DIVERGENCES[options.divergence]}
    return _describe(facts, device), [rank_and_size(groups)[1] for part, groups in parts for _ in part]


def raise_on_all_ranks(error: Exception, groups: Groups, like: object) -> None:
    """Send this rank's error into the all-gather of ``validate=True``, so that every rank raises it."""
    # While compiling, the error stops the trace. Without fullgraph, the call is then made again eagerly.
    if groups and isinstance(like, Tensor) and not torch.compiler.is_compiling():
        _raise_unless_alike(all_gather(error_message(error, like.device), groups), [])


def error_message(error: Exception, device: torch.device) -> Tensor:
    """Encode ``error`` as the uint8 tensor that ``validate=True`` all-gathers, so that every rank raises it."""
    return _encode({"error": str(error)[:300], "type": type(error).__name__}, device)


def _describe(facts: Facts, device: torch.device) -> Tensor:
    """Encode the named values as a fixed-size uint8 tensor to all-gather, with a checksum for each tensor.

    Under ``torch.compile``, numbers and tensors are known only at run time, so an op fills them into a text template.
    """
    lines, numbers, tensors = [], [], []

    def field(value: Any) -> str:
        if isinstance(value, Tensor):
            tensors.append(value.detach())
            return f"values with checksum {{tensors[{len(tensors) - 1}]}}"
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            numbers.append(value)
            return f"{{numbers[{len(numbers) - 1}]}}"
        return "[" + ", ".join([field(item) for item in value]) + "]" if isinstance(value, list) else str(value)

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
def validated(messages: Tensor, target: Tensor, blocks: list[int]) -> Tensor:
    """Raise if the ranks' arguments differ or a rank reported an error, or else return a copy of ``target``.

    ``messages`` is all ranks' encoded arguments. Argument i must match within each run of ``blocks[i]`` ranks. Every
    rank checks all of them, so none goes on to wait for one that has raised. The loss uses the copy, so that a compiler
    can neither drop nor delay this.
    """
    _raise_unless_alike(messages, blocks)
    return target.clone(memory_format=torch.contiguous_format)


@validated.register_fake
def _(messages: Tensor, target: Tensor, blocks: list[int]) -> Tensor:
    return target.new_empty(target.shape)


def _encode(facts: dict[str, str], device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(facts).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8).to(device)


def _raise_unless_alike(messages: Tensor, blocks: list[int]) -> None:
    """Decode all ranks' gathered arguments, and raise if one holds an error or if their values differ.

    Value i is compared within each run of ``blocks[i]`` consecutive ranks, and any further values over all ranks.
    """
    ranks = [json.loads(bytes(message)) for message in messages.view(-1, _MESSAGE_BYTES).tolist()]
    for rank, theirs in enumerate(ranks):
        if "error" in theirs:
            kind = TypeError if theirs["type"] == "TypeError" else ValueError
            raise kind(f"on rank {rank}: {theirs['error']}")
    for rank, theirs in enumerate(ranks):
        for name, block in itertools.zip_longest(ranks[0], blocks, fillvalue=len(ranks)):
            first = rank - rank % block
            if theirs[name] != ranks[first][name]:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {ranks[first][name]} on rank {first}, "
                    f"{theirs[name]} on rank {rank}"
                )
