"""Which back end and devices run a world size."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from conformance.cases.case import Case
from conformance.declaration import Adapter
from conformance.errors import UsageError
from conformance.settings import Settings

# The suite's three copies of a 16-bit input, and room for a loss's fp32 temporaries.
BYTES_PER_ELEMENT = 20


class Missing(Exception):
    """The hardware for a case is not here."""


@dataclass(frozen=True)
class Placement:
    backend: str
    devices: tuple[str, ...]  # by rank

    @property
    def device_type(self) -> str:
        return self.devices[0].partition(":")[0]


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_available(settings: Settings) -> None:
    """Raise if a back end or a world size that was asked for by name cannot run."""
    available = {"nccl": dist.is_nccl_available, "ucc": dist.is_ucc_available, "gloo": dist.is_gloo_available}
    if settings.backend != "auto" and not available[settings.backend]():
        raise UsageError(f"the {settings.backend} back end was asked for, but torch {torch.__version__} lacks it")
    needed = max(settings.world_sizes or (1,))
    if settings.backend == "nccl" and gpu_count() < needed:
        raise UsageError(f"nccl at world size {needed} needs {needed} GPU(s), and {gpu_count()} are visible")


def place(world: int, adapter: Adapter, settings: Settings) -> Placement:
    gpus, backend = gpu_count(), settings.backend
    fits = gpus >= world and "cuda" in adapter.devices
    if fits and (backend in ("nccl", "ucc") or (backend == "auto" and dist.is_nccl_available())):
        return Placement("ucc" if backend == "ucc" else "nccl", tuple(f"cuda:{rank}" for rank in range(world)))
    if backend != "nccl" and "cpu" in adapter.devices:
        return Placement("ucc" if backend == "ucc" else "gloo", ("cpu",) * world)
    if "cuda" not in adapter.devices:
        raise Missing("it runs only on CPUs, and nccl only on GPUs")
    if gpus >= world:
        raise Missing(f"it runs only on GPUs, and the {backend} back end runs on CPUs here")
    raise Missing(f"it needs {world} GPU(s), and {gpus} are visible")


def check_memory(case: Case, placement: Placement) -> None:
    if case.copies == 1:
        return
    needed = case.copies * math.prod(case.tokens) * max(case.class_sizes) * BYTES_PER_ELEMENT
    if placement.device_type == "cuda":
        room = min(torch.cuda.get_device_properties(device).total_memory for device in placement.devices)
    else:
        room = _host_memory() // len(placement.devices)
    if needed > room:
        raise Missing(f"it needs {needed / 2**30:.0f} GiB of memory for each rank")


def _host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, unless it is "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
