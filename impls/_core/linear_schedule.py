"""How a fused loss splits its tokens into chunks, and the check that all ranks split them in the same way.

The number and the sizes of a fused loss's collectives follow from its ``Schedule``. So the first all-gather is padded
to a size that no schedule changes, and carries each rank's schedule, and a sketch of its hidden states, beside its
statistics.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from impls._core import agreement, ignored
from impls._core.groups import Groups, all_gather
from impls.kernels import headers
from impls.kernels.interface import HEADER, LOWEST_ID, STATISTICS
from impls.kernels.library import Op
from impls.kernels.options import Options

# Limits on the default chunk, in tokens. Each chunk reads the weight and its gradient once, and a GPU needs a large
# chunk to amortise that. A CPU gains nothing from more than the smallest.
SMALLEST_CHUNK, LARGEST_CPU_CHUNK, LARGEST_GPU_CHUNK = 512, 512, 4096

# The numbers at the front of the first message, by their names in an error.
_COMPARED = (
    "skip_ignored",
    "recompute (which no_grad and per-token losses imply)",
    "hidden.requires_grad",
    "chunk_size",
    "the number of tokens that are not ignored",
)
_SWITCHES = 3  # the first three are True or False


class Chunking(NamedTuple):
    """A fused loss's keywords about chunks, as the caller passed them."""

    chunk_size: int | None
    recompute: bool
    skip_ignored: bool | None


class Schedule(NamedTuple):
    chunk_size: int
    skips: bool  # whether ignored tokens are left out of the products
    single_pass: bool  # whether forward makes the gradients too, with an all-gather for each chunk
    reduces_hidden: bool  # whether the hidden states get a gradient, which backward all-reduces


def default_chunk_size(tokens: int, on_cpu: bool) -> int:
    """Return the default tokens per chunk: 512 on a CPU, and otherwise a quarter of them, from 512 to 4096.

    It must not depend on a rank's number of classes. For each logit, a chunk holds at most 5/3 of the bytes that
    unfused logits and their gradient do: in 16-bit distillation, 4 + 4 + 2 against 2 + 2 + 2. So from 2048 tokens on,
    its buffers are under half of those.
    """
    quarter = (tokens + 255) // 256 * 64  # rounded up to whole tiles of a product
    return min(max(quarter, SMALLEST_CHUNK), LARGEST_CPU_CHUNK if on_cpu else LARGEST_GPU_CHUNK)


def schedule_for(hidden: Tensor, target: Tensor, chunking: Chunking, single_pass: bool, options: Options) -> Schedule:
    """Build a fused loss's plan for chunking its tokens, with defaults for the arguments that are None.

    No default may depend on the weight, whose width can differ by rank.
    """
    given = chunking.chunk_size
    return Schedule(
        chunk_size=default_chunk_size(target.numel(), target.is_cpu) if given is None else int(given),
        skips=ignored.can_skip(target, chunking.skip_ignored, options),
        single_pass=single_pass,
        reduces_hidden=torch.is_grad_enabled() and hidden.requires_grad,
    )


def facts(hidden: Tensor, schedule: Schedule) -> dict[str, Any]:
    """List the values of a fused loss that ``validate=True`` compares between the ranks, by name."""
    return {
        "hidden's shape": list(hidden.shape),
        "hidden.requires_grad": schedule.reduces_hidden,
        "skip_ignored": schedule.skips,
        "recompute": not schedule.single_pass,
        "chunk_size": schedule.chunk_size if schedule.single_pass else None,
    }


def first_all_gather(message: Tensor, kept_tokens: int, schedule: Schedule, groups: Groups, options: Options) -> Tensor:
    """All-gather a fused loss's first ``message``, a header and softmax statistics, and return all ranks' end to end.

    It is an error on every rank if their schedules or their hidden states differ.
    """
    if not groups:
        return message
    sketch = options.hidden_sketch
    assert sketch is not None
    chunk_size = schedule.chunk_size if schedule.single_pass else 0  # otherwise no collective depends on it
    switches = schedule.skips, not schedule.single_pass, schedule.reduces_hidden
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
    is_close = agreement.hidden_states_match(sketches.unflatten(1, (sketch_size // 2, 2)))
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
        values = [(bool if index < _SWITCHES else int)(schedule[index]) for schedule in schedules]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {values[0]} on rank 0, {value} on rank {rank}"
                )
