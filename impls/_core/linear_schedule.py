"""The ``Schedule`` of a loss that is fused with a linear head, and the check that all ranks have the same one.

The number and the sizes of a fused loss's collectives follow from its schedule. So the first all-gather is padded to a
size that no schedule changes, and carries each rank's schedule. It also carries a *sketch* of the hidden states: two
numbers for each token, which must be close on all ranks. They need not be equal, since each rank computed its own. A
*single pass* computes the gradients in forward. A *message* is the flat buffer that a rank all-gathers.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from impls._core.arguments import Keywords, LinearInputs, product_dtype
from impls._core.groups import Groups, all_gather
from impls.kernels import headers, torch_backend, torch_internals
from impls.kernels.interface import HEADER, LOWEST_ID, STATISTICS
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options
from impls.kernels.pair_interface import REVERSE_KL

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

_SKETCHED_FEATURES = 64  # at least this many are read, at even distances
_CLOSE = 2**-5  # of a hidden state's norm: several roundings in bf16


class Schedule(NamedTuple):
    """How a fused loss will run. It holds only what a custom op can take."""

    chunk_size: int = 0  # in tokens
    skips_ignored: bool = False  # whether ignored tokens are left out of the matrix products
    single_pass: bool = False  # whether forward makes the gradients too, with an all-gather for each chunk
    reduces_hidden: bool = False  # whether the hidden states get a gradient, which backward all-reduces
    dtype: torch.dtype = torch.float32  # in which ``F.linear`` would multiply
    teacher_dtype: torch.dtype = torch.float32  # the same for a teacher's head
    gradient_scale: float = 1.0  # a single pass multiplies its gradients by this, and backward divides them again
    group_name: str | None = None  # of the group over which a single pass all-gathers


def plan(
    hidden: Tensor,
    target: Tensor,
    keywords: Keywords,
    options: Options,
    *,
    groups: Groups,
    teacher: LinearInputs | None,
    weighted: bool,
) -> Schedule:
    """Choose a fused loss's schedule. ``weighted`` says whether the mean gives each token a weight of its own.

    All ranks must choose alike, so nothing here may depend on the weight: not on its width, nor on whether it trains.
    """
    if not isinstance(keywords.recompute, bool):
        raise TypeError(f"recompute must be True or False, got {keywords.recompute!r}")
    dtype, chunk_size = product_dtype(hidden), keywords.chunk_size
    single_pass = torch.is_grad_enabled() and not keywords.recompute and options.reduction != "none"
    gradient_scale = 1.0
    if single_pass and dtype == torch.float16:
        # A single pass rounds the logits' gradient before the loss scale is known. To avoid underflow, it lifts that
        # gradient's maximum, 1 / temperature, to 2^15. So it cannot be used with options that change the maximum.
        has_known_maximum = options.class_weight is None and not options.z_loss and options.divergence != REVERSE_KL
        single_pass = has_known_maximum and not weighted and options.token_temperature is None
        gradient_scale = 2.0**15 * options.temperature
    return Schedule(
        chunk_size=default_chunk_size(target.numel(), target.is_cpu) if chunk_size is None else int(chunk_size),
        skips_ignored=_skips_ignored(target, keywords.skip_ignored, options),
        single_pass=single_pass,
        reduces_hidden=torch.is_grad_enabled() and hidden.requires_grad,
        dtype=dtype,
        teacher_dtype=dtype if teacher is None else product_dtype(teacher.hidden),
        gradient_scale=gradient_scale,
        group_name=groups[0].group_name if groups and single_pass else None,
    )


def default_chunk_size(tokens: int, on_cpu: bool) -> int:
    """Return the default tokens per chunk: 512 on a CPU, and otherwise a quarter of them, from 512 to 4096.

    It must not depend on a rank's number of classes. A chunk takes at most 5/3 of the bytes per logit that unfused
    logits and their gradient do (10 against 6, in 16-bit distillation). So from 2048 tokens on, where a chunk has a
    quarter of the tokens, it takes under half their memory.
    """
    quarter = (tokens + 255) // 256 * 64  # rounded up to whole tiles of a product
    return min(max(quarter, SMALLEST_CHUNK), LARGEST_CPU_CHUNK if on_cpu else LARGEST_GPU_CHUNK)


def _skips_ignored(target: Tensor, skip_ignored: bool | None, options: Options) -> bool:
    """Return whether to drop ignored tokens. That reads the target on the host, which no trace or CUDA graph can do."""
    if not (skip_ignored is None or isinstance(skip_ignored, bool)):
        raise TypeError(f"skip_ignored must be True, False or None, got {skip_ignored!r}")
    if not options.ignores or not (target.is_cpu if skip_ignored is None else skip_ignored):
        return False
    if torch.compiler.is_compiling() or get_proxy_mode() is not None or not torch_internals.is_plain(target):
        return False
    return not (target.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def facts(hidden: Tensor, schedule: Schedule) -> dict[str, Any]:
    """List the values of a fused loss that ``validate=True`` compares between the ranks, by name."""
    return {
        "hidden's shape": list(hidden.shape),
        "hidden.requires_grad": schedule.reduces_hidden,
        "skip_ignored": schedule.skips_ignored,
        "recompute": not schedule.single_pass,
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
    switches = schedule.skips_ignored, not schedule.single_pass, schedule.reduces_hidden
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
        values = [(bool if index < _SWITCHES else int)(schedule[index]) for schedule in schedules]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {values[0]} on rank 0, {value} on rank {rank}"
                )
