"""Choosing the back end and the devices on which a given number of ranks run."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from conformance.core.errors import UsageError
from conformance.core.settings import Settings

# Memory per logit: the suite's three copies of a 16-bit input, and room for a loss's fp32 temporaries.
BYTES_PER_ELEMENT = 20


class HardwareMissing(Exception):
    """Raised when this machine cannot run a case. The case is then reported as skipped."""


@dataclass(frozen=True)
class Placement:
    """Where a case runs: the back end, the number of ranks, and the number of GPUs."""

    backend: str
    world: int
    gpus: int  # how many the ranks share; 0 on CPUs
    borrowed: str | None = None  # the device to use, if the run has reserved one already

    @property
    def device_type(self) -> str:
        return "cuda" if self.gpus else "cpu"


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_available(settings: Settings, local_ranks: int | None = None) -> None:
    """Raise ``UsageError`` if the GPUs or the back end that the settings explicitly ask for are missing.

    ``local_ranks`` is the number of ranks on this machine, by default the largest of ``settings.world_sizes``.
    """
    if gpu_count() < (required := max(settings.require_gpus, int(settings.device == "cuda"))):
        raise UsageError(f"{required} GPU(s) are required, and {gpu_count()} are visible")
    available = {"nccl": dist.is_nccl_available, "ucc": dist.is_ucc_available, "gloo": dist.is_gloo_available}
    if settings.backend != "auto" and not available[settings.backend]():
        raise UsageError(f"the {settings.backend} back end was asked for, but torch {torch.__version__} lacks it")
    needed = local_ranks or max(settings.world_sizes or (1,))
    if settings.backend == "nccl" and gpu_count() < needed:
        raise UsageError(f"nccl with {needed} rank(s) needs {needed} GPU(s), and {gpu_count()} are visible")


def place(world: int, devices: Collection[str], settings: Settings) -> Placement:
    backend, gpus = choose(world, settings, devices)
    return Placement(backend, world, gpus)


def choose(ranks: int, settings: Settings, devices: Collection[str]) -> tuple[str, int]:
    """Return the back end for ``ranks`` ranks on one machine, and how many GPUs they use (0 on CPUs).

    ``devices`` are the device types that the adapter supports. Raises ``HardwareMissing`` if none of them can be used.
    """
    gpus, backend = gpu_count(), settings.backend
    allowed = {device for device in devices if settings.device in ("auto", device)}
    if "cuda" in allowed and gpus >= ranks and backend != "gloo" and (backend != "auto" or dist.is_nccl_available()):
        return "ucc" if backend == "ucc" else "nccl", ranks
    # Use GPUs over gloo if --device cuda was given, or if --require-gpus covers all the ranks.
    must_use_gpus = settings.device == "cuda" or ranks <= settings.require_gpus
    if "cuda" in allowed and must_use_gpus and gpus and backend in ("auto", "gloo"):
        return "gloo", min(gpus, ranks)
    if "cpu" in allowed and backend != "nccl":
        return "ucc" if backend == "ucc" else "gloo", 0
    if "cuda" not in allowed:
        raise HardwareMissing(f"the adapter runs only on {' or '.join(sorted(devices))}, which this run does not use")
    hint = "; --device cuda --backend gloo shares them" if gpus else ""
    raise HardwareMissing(f"the case needs {ranks} GPU(s) of its own, and {gpus} are visible{hint}")


def check_memory(elements: int, placement: Placement) -> None:
    """Raise ``HardwareMissing`` unless each rank has enough memory for ``elements`` logits."""
    if not (needed := elements * BYTES_PER_ELEMENT):
        return
    if placement.device_type == "cuda":
        each = min(torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count()))
        room = each * placement.gpus // placement.world
    else:
        room = _host_memory() // placement.world
    if needed > room:
        raise HardwareMissing(f"the case needs {needed / 2**30:.0f} GiB of memory for each rank")


def _host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, unless it is "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
