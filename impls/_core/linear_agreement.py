"""A fused loss's all-gathers, which also check that all ranks have the same ``Schedule`` and hidden states.

The number and the sizes of a fused loss's collectives follow from its schedule. So the first all-gather is padded to a
size that no schedule changes, and carries each rank's schedule. It also carries a *sketch* of the hidden states: two
numbers for each token, which must be close on all ranks. They need not be equal, since each rank computed its own. A
*message* is the flat buffer that a rank all-gathers.
"""

import math
from typing import Any

import torch
from torch import Tensor

from impls._core.groups import Groups, all_gather
from impls._core.linear_schedule import Schedule
from impls.kernels import headers, torch_backend, torch_internals
from impls.kernels.interface import HEADER, LOWEST_ID, STATISTICS
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options

# The numbers at the front of the first message, by their names in an error.
_COMPARED = (
    "skip_ignored",
    "recompute (or no_grad)",
    "hidden.requires_grad",
    "chunk_size",
    "the number of tokens that are not ignored",
)
_SWITCHES, _CHUNK_SIZE = 3, 3  # the first three are True or False, and the next is 0 for None

_SKETCHED_FEATURES = 64  # at least this many are read, at even distances
_CLOSE = 2**-5  # of a hidden state's norm: several roundings in bf16


def facts(hidden: Tensor, schedule: Schedule) -> dict[str, Any]:
    """List the values of a fused loss that ``validate=True`` compares between the ranks, by name."""
    return {
        "hidden's shape": list(hidden.shape),
        "hidden.requires_grad": schedule.reduces_hidden,
        "skip_ignored": schedule.skips_ignored,
        "recompute": schedule.rules_out_single_pass,
        "chunk_size": schedule.chunk_size if schedule.single_pass else None,
    }


def with_hidden_states(options: Options, hidden: Tensor, target: Tensor) -> Options:
    """Return ``options`` with a sketch of one model's ``hidden[..., D]`` added, for the ranks to compare."""
    added, earlier = hidden_sketch(hidden.detach(), target, options).unsqueeze(1), options.hidden_sketch
    return options._replace(hidden_sketch=added if earlier is None else torch.cat([earlier, added], 1))


@Op
def hidden_sketch(hidden: Tensor, target: Tensor, options: Options) -> Tensor:
    """Reduce ``hidden[..., D]`` to fp64 ``[tokens, 2]``: a norm and a fixed projection, or NaN for an ignored token."""
    check_memory("the hidden states", hidden)
    features = hidden[..., :: max(1, hidden.shape[-1] // _SKETCHED_FEATURES)].float()
    direction = torch.arange(features.shape[-1], dtype=torch.float32, device=hidden.device).cos()
    both = torch.stack([torch.linalg.vector_norm(features, dim=-1), (features * direction).sum(-1)], -1)
    return both.reshape(-1, 2).double().where(torch_backend.kept_tokens(target, options).unsqueeze(-1), math.nan)


@hidden_sketch.register_fake
def _(hidden: Tensor, target: Tensor, options: Options) -> Tensor:
    return hidden.new_empty(target.numel(), 2, dtype=torch.float64)


def groups_of(schedule: Schedule) -> Groups:
    """Look up a single pass's process group by its name, since a custom op cannot take the group itself."""
    return [] if schedule.group_name is None else [torch_internals.group_named(schedule.group_name)]


def all_gather_chunk(message: Tensor, tokens: slice, kept_tokens: int, schedule: Schedule, options: Options) -> Tensor:
    """In a single pass, all-gather the softmax statistics of the chunk ``tokens``, and return all ranks' end to end."""
    if tokens.start == 0:
        return first_all_gather(message, kept_tokens, schedule, groups_of(schedule), options)
    return all_gather(message, groups_of(schedule))


def first_all_gather(message: Tensor, kept_tokens: int, schedule: Schedule, groups: Groups, options: Options) -> Tensor:
    """All-gather a fused loss's first ``message`` of softmax statistics, and return all ranks' concatenated.

    It is an error on every rank if their schedules or their hidden states differ.
    """
    if not groups:
        return message
    sketch = options.hidden_sketch
    assert sketch is not None
    chunk_size = schedule.chunk_size if schedule.single_pass else 0  # otherwise no collective depends on it
    switches = schedule.skips_ignored, schedule.rules_out_single_pass, schedule.reduces_hidden
    padded = with_schedule(message, [*[int(switch) for switch in switches], chunk_size, kept_tokens], sketch)
    gathered = all_gather(padded, groups).view(-1, padded.shape[0])
    return without_schedules(gathered, sketch.numel(), message.numel(), options)


@Op
def with_schedule(message: Tensor, compared: list[int], sketch: Tensor) -> Tensor:
    """Return the buffer to all-gather: the numbers in ``compared``, the hidden states' sketch, ``message``, zeros."""
    padded = message.new_zeros(_padded_size(sketch))
    for index, number in enumerate(compared):
        if number:
            padded[index].fill_(number)  # a copy from a Python list would make the host wait for a GPU
    torch.cat([sketch.flatten(), message], out=padded[len(compared) :][: sketch.numel() + len(message)])
    return padded


@with_schedule.register_fake
def _(message: Tensor, compared: list[int], sketch: Tensor) -> Tensor:
    return message.new_empty(_padded_size(sketch))


def _padded_size(sketch: Tensor) -> int:
    return len(_COMPARED) + sketch.numel() + HEADER + sketch.shape[0] * STATISTICS


@Op
def without_schedules(gathered: Tensor, sketch_size: int, length: int, options: Options) -> Tensor:
    """Compare the ranks' schedules and sketches, and return their messages of ``length`` numbers, end to end.

    Each row of ``gathered[ranks, size]`` is one rank's ``with_schedule`` buffer. Schedules that differ are an error at
    once, even without ``options.raises``, since the ranks would not agree on which collective comes next.
    """
    schedules, sketches, padded = gathered.tensor_split([len(_COMPARED), len(_COMPARED) + sketch_size], 1)
    if options.checks_on_host:
        _raise_unless_alike(schedules.tolist())
    else:
        matches = (schedules == schedules[0]).all()
        headers.assert_on_device(matches, f"these must match across ranks: {'; '.join(_COMPARED)}")
    messages = padded[:, :length].clone(memory_format=torch.contiguous_format)
    sketches = sketches.unflatten(1, (sketch_size // 2, 2))
    is_close = ~((sketches - sketches[0]).abs() > _CLOSE * sketches[0, ..., :1]).any()  # NaN is close to anything
    if options.raises:
        headers.require(is_close, headers.OTHER_HIDDEN_STATES, options)
    else:  # a class id out of range marks the results as invalid
        messages[:, LOWEST_ID].masked_fill_(~is_close, -1)
    return messages.view(-1)


@without_schedules.register_fake
def _(gathered: Tensor, sketch_size: int, length: int, options: Options) -> Tensor:
    return gathered.new_empty(gathered.shape[0] * length)


def _raise_unless_alike(schedules: list[list[float]]) -> None:
    for index, name in enumerate(_COMPARED):
        values: list[Any] = [(bool if index < _SWITCHES else int)(schedule[index]) for schedule in schedules]
        values = [value or None for value in values] if index == _CHUNK_SIZE else values
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {values[0]} on rank 0, {value} on rank {rank}"
                )
