"""Timing one step, on a CPU or on a GPU."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from conformance.core import torch_internals

# A GPU's clock is below this, so that a pause of this many cycles a second is never too short.
CYCLES_PER_SECOND = 3e9


class Lap(NamedTuple):
    """In seconds."""

    device: float  # from the step's start to the end of its last kernel
    host: float  # until the step returned


def lap(step: Callable[[], object], device: torch.device, head_start: float = 0.0) -> Lap:
    """Time a step from a start that all ranks share. Freeing its result is not counted.

    An idle GPU waits for the host's first launch, and between short kernels. Given a ``head_start`` in seconds, it is
    kept busy while the host queues the whole step, and the device's time is then that of the kernels alone.
    """
    if dist.is_initialized() and dist.get_world_size() > 1:  # all pause equally long, or one would wait in a collective
        longest = torch.full((1,), head_start, device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        head_start = longest.item()
    if device.type != "cuda":
        host, _ = _on_the_host(step)
        return Lap(host, host)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    if head_start:
        torch_internals.keep_the_gpu_busy(int(head_start * CYCLES_PER_SECOND))
    start.record()
    host, _ = _on_the_host(step)
    end.record()
    torch.cuda.synchronize(device)
    return Lap(start.elapsed_time(end) / 1e3, host)


def head_start_for(laps: list[Lap]) -> float:
    """Choose a head start that outlasts the host's part of each of these steps, even if it is slower next time."""
    return 2 * max(each.host for each in laps) + 1e-3


def _on_the_host(step: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = step()
    return time.perf_counter() - began, result
