"""What a script asks of ``torch.cuda`` and ``torch.accelerator``: devices, memory, streams and random numbers."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from .. import patching
from .common import for_scripts, note, nothing, refuse

_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(name="CPU", total_memory=_MEMORY, major=8, minor=0, multi_processor_count=1, uuid="CPU")


class _Event(torch.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        note("streams")
        return super().__new__(cls, "cpu")

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Any) -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    __init__ = wait = synchronize = nothing


class _Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        note("streams")
        return super().__new__(cls, "cpu")

    def record_event(self, event: Any = None) -> Any:
        event = event or _Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    __init__ = __exit__ = wait_event = wait_stream = synchronize = nothing

    def __enter__(self) -> Any:
        return self


class _Current:
    """The index of this process's device."""

    index = 0

    @classmethod
    def choose(cls, device: Any) -> None:
        cls.index = device if isinstance(device, int) else torch.device(device).index or 0


def stand_in() -> None:
    for stand_in, functions in _functions().items():
        for names, ours in functions.items():
            for name in names.split():
                for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
                    for_scripts(owner, name, ours, stand_in)
    for owner in (torch.cuda, torch.cuda.random):  # for torch's fork_rng too
        patching.replace(owner, "get_rng_state", lambda original, device=None: torch.get_rng_state())
        patching.replace(
            owner, "set_rng_state", lambda original, new_state, device=None: torch.set_rng_state(new_state)
        )
    for_scripts(torch.cuda.nccl, "version", lambda: (0, 0, 0), "gloo")
    torch.cuda.Stream, torch.cuda.Event = _Stream, _Event  # type: ignore[misc]
    torch.cuda.default_generators = defaultdict(lambda: torch.default_generator)  # type: ignore[assignment]
    for name in ("__init__", "__enter__", "__exit__"):
        setattr(torch.cuda.device, name, nothing)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, nothing)
    patching.replace(torch.cuda.CUDAGraph, "__new__", _refuse_graphs)
    patching.replace(torch.cuda, "graph_pool_handle", _refuse_graphs)


def _refuse_graphs(*args: Any, **kwargs: Any) -> None:
    refuse("CUDA graphs")


def _functions() -> dict[str, dict[str, Callable[..., Any]]]:
    """Return, for each stand-in, the functions that replace those of these names."""

    def always(value: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: value

    return {
        "queries": {
            "is_available is_initialized is_bf16_supported is_tf32_supported": always(True),
            "current_accelerator": always(torch.device("cuda")),
            "device_count": _device_count,
            "set_device set_device_index": _Current.choose,
            "current_device current_device_index": lambda: _Current.index,
            "get_device_properties": always(_PROPERTIES),
            "get_device_name": always(_PROPERTIES.name),
            "get_device_capability": always((_PROPERTIES.major, _PROPERTIES.minor)),
            "mem_get_info": always((_MEMORY, _MEMORY)),
            "memory_stats": lambda device=None: defaultdict(int),
            "memory_allocated memory_reserved max_memory_allocated max_memory_reserved device_memory_used": always(0),
            "utilization": always(0),
            "memory_summary": always(""),
            "init empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated": nothing,
            "set_per_process_memory_fraction set_sync_debug_mode _lazy_init": nothing,
            "is_current_stream_capturing": always(False),
        },
        "streams": {
            "current_stream default_stream": _Stream,
            "stream": contextlib.nullcontext,
            "synchronize set_stream": nothing,
        },
        "random": {
            "manual_seed manual_seed_all": nothing,  # a seed for each rank must not reach what the CPU shuffles
            "initial_seed": torch.initial_seed,
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
            "_lazy_call": lambda function, **kwargs: function(),
        },
    }


def _device_count() -> int:
    """Return as many GPUs as the command names in CUDA_VISIBLE_DEVICES, or else as its launcher has ranks."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        named.count(",") + 1 if named else int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
    )
