"""Timing of one call, on a CPU or on a GPU."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from conformance.core import torch_internals

# Higher than any GPU's clock rate, so that a pause converted to cycles at this rate is never too short.
CYCLES_PER_SECOND = 3e9


class Lap(NamedTuple):
    """The duration of one call, in seconds."""

    device: float  # from the call's start to the end of its last kernel
    host: float  # until the call returned to Python


def lap(call: Callable[[], object], device: torch.device, head_start: float = 0.0) -> Lap:
    """Time ``call`` from a start that all ranks share. The time to free its result is not counted.

    An idle GPU waits for the host's first launch, and between short kernels. With a ``head_start`` in seconds, the GPU
    is kept busy while the host queues the whole call, so that the device time is that of the kernels alone.
    """
    if dist.is_initialized() and dist.get_world_size() > 1:  # all pause equally long, or one would wait in a collective
        longest = torch.full((1,), head_start, device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        head_start = longest.item()
    if device.type != "cuda":
        host, _ = _on_the_host(call)
        return Lap(host, host)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    if head_start:
        torch_internals.keep_the_gpu_busy(int(head_start * CYCLES_PER_SECOND))
    start.record()
    host, _ = _on_the_host(call)
    end.record()
    torch.cuda.synchronize(device)
    return Lap(start.elapsed_time(end) / 1e3, host)


def head_start_for(laps: list[Lap]) -> float:
    """Return a head start, in seconds, that outlasts the host time of these laps even if the next is slower."""
    return 2 * max(each.host for each in laps) + 1e-3


def _on_the_host(call: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result
