"""What a rank says of its arguments beside its numbers, so that all ranks reach one verdict on them.

A rank that raised alone would leave the others waiting in the collective. So each sends a header, and
all judge all the headers afterwards: on a CPU by raising, and elsewhere by NaN, which needs no host sync.
"""

import math

import torch
from torch import Tensor

from impls.library import Op
from impls.options import check_classes

START, SIZE, LOWEST_ID, HIGHEST_ID, LOWEST_TEMPERATURE = range(5)
LENGTH = 5


def make(start: int, size: int, ids: Tensor, temperature: float | Tensor) -> Tensor:
    """The header ``[LENGTH]`` of a shard ``start:start + size``; ``ids`` is 0 at ignored tokens."""
    # Filled in place: a copy from a Python list would make the host wait for a GPU.
    header = ids.new_zeros(LENGTH, dtype=torch.float64)
    header[START].fill_(start)
    header[SIZE].fill_(size)
    if ids.numel():
        header[LOWEST_ID], header[HIGHEST_ID] = ids.aminmax()
    if isinstance(temperature, Tensor) and temperature.numel():
        header[LOWEST_TEMPERATURE] = temperature.detach().min()
    else:
        header[LOWEST_TEMPERATURE].fill_(1)
    return header


@Op
def judge(
    headers: Tensor, axis: str, length: int | None, vocab_size: int | None, weights: int | None, loud: bool
) -> Tensor:
    """The number of real classes as an fp64 scalar, if ``headers[ranks, LENGTH]`` are sound.

    If they aren't, raises where ``loud`` is set, and returns NaN otherwise. The shards must cover
    ``axis`` ("vocab", "seq", or "" for no such check) exactly once, up to ``length`` if it is given.
    ``weights`` is the length of the class weights.
    """
    if not loud:
        return _judge_on_device(headers, axis, length, vocab_size, weights)
    classes = _judge_on_host(headers.tolist(), axis, length, vocab_size, weights)
    return headers.new_full((), classes)


@judge.register_fake
def _(headers: Tensor, *others: object) -> Tensor:
    return headers.new_empty(())


def spoiler(classes: Tensor) -> Tensor:
    """A factor of 1, or NaN if ``judge`` gave NaN. A compiler would fold ``classes * 0``, and drop the judge."""
    return torch.where(classes.isnan(), classes, 1)


def _judge_on_host(
    headers: list[list[float]], axis: str, length: int | None, vocab_size: int | None, weights: int | None
) -> int:
    total = int(sum(header[SIZE] for header in headers))
    if axis:
        _check_cover([(int(h[START]), int(h[START] + h[SIZE])) for h in headers], axis, length)
    classes = total if vocab_size is None else vocab_size
    if axis == "vocab":
        check_classes(total, vocab_size, weights)
    for rank, header in enumerate(headers):
        where = f" on rank {rank}" if len(headers) > 1 else ""
        for class_id in (header[LOWEST_ID], header[HIGHEST_ID]):
            if not 0 <= class_id < classes:
                raise ValueError(
                    f"target holds class id {int(class_id)}{where}, which is out of range for "
                    f"{classes} classes and is not ignore_index"
                )
        if not header[LOWEST_TEMPERATURE] > 0:
            raise ValueError(f"temperature must be positive, got {header[LOWEST_TEMPERATURE]}{where}")
    return classes


def _check_cover(ranges: list[tuple[int, int]], axis: str, length: int | None) -> None:
    fault, reached = None, 0
    for start, stop in sorted(shard for shard in ranges if shard[1] > shard[0]):
        if start < 0:
            fault = f"start at {start}"
        elif start != reached:
            fault = f"leave a gap at {reached}:{start}" if start > reached else f"overlap at {start}"
        if fault:
            break
        reached = stop
    if fault is None and length is not None and reached != length:
        fault = f"end at {reached}, " + ("leaving a gap before" if reached < length else "past")
        fault += f" {axis}_len={length}"
    if fault:
        held = ", ".join(f"rank {rank} has {start}:{stop}" for rank, (start, stop) in enumerate(ranges))
        raise ValueError(f"the shards {fault} ({held}); if they differ in size, pass each rank's own {axis}_start")


def _judge_on_device(
    headers: Tensor, axis: str, length: int | None, vocab_size: int | None, weights: int | None
) -> Tensor:
    start, size, lowest, highest, temperature = headers.unbind(1)
    total = size.sum()
    classes = total if vocab_size is None else torch.full_like(total, vocab_size)
    sound = (lowest >= 0) & (highest < classes) & (temperature > 0)
    if axis:
        # The shards tile the axis exactly if none overlaps another, and all lie within their total size.
        stop = start + size
        shared = (torch.minimum(stop, stop[:, None]) - torch.maximum(start, start[:, None])).clamp(min=0)
        sound &= (shared.sum(0) == size) & ((size == 0) | (start >= 0) & (stop <= total))
    if length is not None:
        sound &= total == length
    if axis == "vocab":
        sound &= classes <= total
    if weights is not None:
        sound &= (classes == weights) | (total == weights)
    return torch.where(sound.all(), classes, math.nan)
