"""Counting of the kernels that a call launches, other than those of its collectives."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.profiler import DeviceType, profile, record_function

from impls.kernels import native_backend

# The ops that launch nothing, or only what the ops inside them launch. Any other counts.
FREE = frozenset(
    "empty empty_like empty_strided new_empty detach alias as_strided view view_as select slice permute t transpose "  # noqa: SIM905
    "numpy_T expand flatten unsqueeze squeeze movedim reshape narrow unbind split split_with_sizes to _to_copy clone "
    "contiguous ones_like new_ones new_full new_zeros set_ cross_entropy_loss nll_loss_nd kl_div linear matmul "
    "result_type".split()
)
_CALL = "the call"


def count(call: Callable[[], object], device: torch.device) -> int | None:
    """Run ``call`` under the profiler, and return how many kernels it launches.

    On a GPU, kernels and copies count, except NCCL's. On a CPU, torch's computing ops and the C kernels of ``impls``
    count, and compiled code gives None.
    """
    native = mock.Mock(wraps=native_backend.library())
    with (
        mock.patch.object(native_backend, "loaded", return_value=native),
        profile() as recorded,
        record_function(_CALL),
    ):
        call()
    events = recorded.events()
    if device.type == "cuda":
        # A named range, such as a compiled region, shows on the GPU's timeline too.
        ran = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
        return sum("nccl" not in event.name.lower() for event in ran)
    if any(event.name.startswith("Torch-Compiled") for event in events):
        return None
    kernels = [name for name, *_ in native.method_calls if name != "impls_prefer_huge_pages"]
    return len(kernels) + len(list(of_torch(event for event in events if event.name == _CALL)))  # not gloo's threads


def of_torch(events: Iterable[Any], skipped: tuple[str, ...] = ("c10d::", "gloo:")) -> Iterator[str]:
    """Yield the names of the outermost ATen ops that do work in these profiler events and their children.

    Events whose names start with a prefix in ``skipped`` are not searched.
    """
    for event in events:
        name = event.name.removeprefix("aten::")
        if event.name.startswith("aten::") and name not in FREE:
            yield name
        elif not event.name.startswith(skipped):
            yield from of_torch(event.cpu_children, skipped)
