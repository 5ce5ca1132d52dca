"""What the ranks do: try each implementation once under the suite's eye, then time them in turn."""

import contextlib
import ctypes
import functools
import gc
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from conformance.bench.workload import Workload
from conformance.cases.case import Case
from conformance.loading import Reference
from conformance.runner.rank import Rank

LIMIT = "one read and one clone"


def verify(rank: Rank, reference: Reference, case: Case, threads: int) -> str | None:
    """What is wrong with the result, if anything. This also compiles and warms up."""
    torch.set_num_threads(threads)
    workload = Workload(rank.adapter(reference, case), case, rank.shard(case))
    tensors = workload.fresh_inputs()
    with workload.context():
        with rank.tracer.phase("forward"):
            outputs = workload.forward(tensors)
        with rank.tracer.phase("backward"):
            gradients = workload.backward(tensors, outputs)
    return workload.fault(outputs | gradients)


def measure(rank: Rank, subjects: dict[str, tuple[Reference, Case]], repeats: int, threads: int) -> dict[str, Any]:
    """By implementation: its seconds forward and backward in each round, its peak memory, and its input's size."""
    torch.set_num_threads(threads)
    workloads = {
        name: Workload(rank.adapter(ref, case), case, rank.shard(case)) for name, (ref, case) in subjects.items()
    }
    device, first = rank.device, next(iter(workloads.values()))

    def call(workload: Workload, tensors: dict[str, torch.Tensor]) -> list[float]:
        outputs: dict[str, torch.Tensor] = {}
        with workload.context():
            steps = (lambda: outputs.update(workload.forward(tensors)), lambda: workload.backward(tensors, outputs))
            return _timed(steps, device)

    def limit(tensors: dict[str, torch.Tensor]) -> list[float]:
        logits = next(iter(tensors.values())).detach().flatten()
        as_floats = logits[: len(logits) // 2 * 2].view(torch.float32)  # whose sum is the fastest read that torch has
        return _timed((as_floats.sum, logits.clone), device)

    found: dict[str, Any] = {name: {"seconds": []} for name in (*workloads, LIMIT)}
    with rank.tracer.removed(), _no_collection():
        for name, workload in workloads.items():
            tensors = workload.fresh_inputs()
            found[name]["inputs"] = sum(tensor.nbytes for tensor in tensors.values())
            found[name]["peak"] = _peak(functools.partial(call, workload, tensors), device)
            del tensors
        order = list(found)
        for round_ in range(repeats):
            # Each round starts with another one, so that none always follows the same neighbour.
            for name in order[round_ % len(order) :] + order[: round_ % len(order)]:
                seconds = (
                    limit(first.fresh_inputs())
                    if name == LIMIT
                    else call(workloads[name], workloads[name].fresh_inputs())
                )
                found[name]["seconds"].append(seconds)
    return found


def _timed(steps: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The seconds that each step takes, from a start that all ranks share. Freeing their results is not counted."""
    on_gpu, kept = device.type == "cuda", []
    if dist.get_world_size() > 1:
        dist.all_reduce(torch.zeros(1, device=device))

    def mark() -> Any:
        if not on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    if on_gpu:
        torch.cuda.synchronize(device)
    marks = [mark()]
    for step in steps:
        kept.append(step())
        marks.append(mark())
    if on_gpu:
        torch.cuda.synchronize(device)
    return [a.elapsed_time(b) / 1e3 if on_gpu else b - a for a, b in itertools.pairwise(marks)]


def _peak(call: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that the call adds: allocated on a GPU, and resident on a CPU under Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    resident = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")
        resident = _status("VmRSS")
    call()  # even if it cannot be measured, since the other ranks make the call
    return None if resident is None else _status("VmHWM") - resident


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A full collection takes longer than a small call. Freezing what exists keeps them short."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
