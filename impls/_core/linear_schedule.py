"""How a fused loss splits its tokens into chunks, and the check that all ranks split them in the same way.

The number and the sizes of a fused loss's collectives follow from its ``Schedule``. So the first all-gather is padded
to a size that no schedule changes, and carries each rank's schedule beside its statistics.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from impls._core import ignored
from impls._core.groups import Groups, all_gather
from impls.kernels.interface import HEADER, LOWEST_ID
from impls.kernels.library import Op
from impls.kernels.options import Options

# Limits on the default chunk, in tokens. Each chunk reads the weight and its gradient once, and a GPU needs a large
# chunk to amortise that. A CPU gains nothing from more than the smallest.
SMALLEST_CHUNK, LARGEST_CPU_CHUNK, LARGEST_GPU_CHUNK = 512, 512, 4096

# The numbers at the front of the first message, by their names in an error.
_COMPARED = (
    "skip_ignored",
    "recompute (which no_grad and per-token losses imply)",
    "chunk_size",
    "the number of tokens that are not ignored",
)
_SWITCHES = 2  # the first two are True or False


class Chunking(NamedTuple):
    """A fused loss's keywords about chunks, as the caller passed them."""

    chunk_size: int | None
    recompute: bool
    skip_ignored: bool | None


class Schedule(NamedTuple):
    chunk_size: int
    all_tokens: int  # the number of tokens, ignored ones included
    skips: bool  # whether ignored tokens are left out of the products
    single_pass: bool  # whether forward makes the gradients too, with an all-gather for each chunk


def default_chunk_size(tokens: int, on_cpu: bool) -> int:
    """Return the default tokens per chunk: 512 on a CPU, and otherwise a quarter of them, from 512 to 4096.

    It must not depend on a rank's number of classes. For each logit, a chunk holds at most 5/3 of the bytes that
    unfused logits and their gradient do: in 16-bit distillation, 4 + 4 + 2 against 2 + 2 + 2. So from 2048 tokens on,
    its buffers are under half of those.
    """
    quarter = (tokens + 255) // 256 * 64  # rounded up to whole tiles of a product
    return min(max(quarter, SMALLEST_CHUNK), LARGEST_CPU_CHUNK if on_cpu else LARGEST_GPU_CHUNK)


def schedule_for(
    target: Tensor, chunk_size: int | None, skip_ignored: bool | None, single_pass: bool, options: Options
) -> Schedule:
    """Build a fused loss's plan for chunking its tokens, with defaults for the arguments that are None.

    No default may depend on the weight, whose width can differ by rank.
    """
    tokens = target.numel()
    chunk = default_chunk_size(tokens, target.is_cpu) if chunk_size is None else int(chunk_size)
    return Schedule(chunk, tokens, ignored.can_skip(target, skip_ignored, options), single_pass)


def facts(hidden: Tensor, schedule: Schedule) -> dict[str, Any]:
    """List the values of a fused loss that ``validate=True`` compares between the ranks, by name."""
    return {
        "hidden's shape": list(hidden.shape),
        "hidden.requires_grad": torch.is_grad_enabled() and hidden.requires_grad,
        "skip_ignored": schedule.skips,
        "recompute": not schedule.single_pass,
        "chunk_size": schedule.chunk_size if schedule.single_pass else None,
    }


def first_all_gather(message: Tensor, per_token: int, kept_tokens: int, schedule: Schedule, groups: Groups) -> Tensor:
    """All-gather a fused loss's first softmax statistics, and check that all ranks chunk their tokens alike.

    ``message`` is ``[HEADER + n * per_token]``, and all ranks' are returned end to end. If the ranks' schedules differ,
    every rank raises on a CPU. Elsewhere that would take a host sync, so the loss becomes NaN.
    """
    if not groups:
        return message
    chunk_size = schedule.chunk_size if schedule.single_pass else 0  # otherwise no collective depends on it
    compared = [int(schedule.skips), int(not schedule.single_pass), chunk_size, kept_tokens]
    size = len(compared) + HEADER + schedule.all_tokens * per_token
    gathered = all_gather(with_schedule(message, compared, size), groups)
    return without_schedules(gathered.view(-1, size), message.numel())


@Op
def with_schedule(message: Tensor, compared: list[int], size: int) -> Tensor:
    """Return a ``[size]`` buffer to all-gather: the chunk settings in ``compared``, ``message``, then zeros."""
    padded = message.new_zeros(size)
    for index, number in enumerate(compared):
        if number:
            padded[index].fill_(number)  # a copy from a Python list would make the host wait for a GPU
    padded[len(compared) : len(compared) + len(message)] = message
    return padded


@with_schedule.register_fake
def _(message: Tensor, compared: list[int], size: int) -> Tensor:
    return message.new_empty(size)


@Op
def without_schedules(gathered: Tensor, length: int) -> Tensor:
    """Check that the ranks' chunk settings match, and return the gathered data without them.

    Each row of ``gathered[ranks, size]`` is one rank's ``with_schedule`` buffer. Returns the ``length`` numbers after
    each rank's settings, ``[ranks * length]``. A mismatch raises on a CPU, and elsewhere makes the loss NaN.
    """
    schedules = gathered[:, : len(_COMPARED)]
    messages = gathered[:, len(_COMPARED) : len(_COMPARED) + length].clone(memory_format=torch.contiguous_format)
    if gathered.is_cpu:
        _raise_unless_alike(schedules.tolist())
    else:  # every back end answers a class id of -1 with NaN
        messages[:, LOWEST_ID].masked_fill_((schedules != schedules[0]).any(), -1)
    return messages.view(-1)


@without_schedules.register_fake
def _(gathered: Tensor, length: int) -> Tensor:
    return gathered.new_empty(gathered.shape[0] * length)


def _raise_unless_alike(schedules: list[list[float]]) -> None:
    for index, name in enumerate(_COMPARED):
        values = [(bool if index < _SWITCHES else int)(schedule[index]) for schedule in schedules]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {values[0]} on rank 0, {value} on rank {rank}"
                )
