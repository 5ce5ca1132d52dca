"""The versions, hardware and settings that a report was made with."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from conformance.core.settings import Settings
from conformance.engine.loading.resolving import AnyImplementation
from conformance.ranks.processes.placement import gpu_count


def describe(settings: Settings, implementations: list[AnyImplementation]) -> dict[str, Any]:
    return machine() | {
        "level": settings.level,
        "seed": settings.seed,
        "backend": settings.backend,
        "world_sizes": list(settings.worlds),
        "select": settings.select,
        "strict": settings.strict,
        "logits": settings.logits,
        "libraries": libraries(implementations),
    }


def libraries(implementations: list[AnyImplementation]) -> dict[str, str]:
    return {one.name: one.version for one in implementations if one.version}


def machine() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_name(index) for index in range(gpu_count())]
    return {
        "conformance": _version("xent-conformance"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if gpus and dist.is_nccl_available() else None,
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "gpus": gpus,
        "tf32": "off, unless the loss turns it on",
    }


def _version(distribution: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def _cpu() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
