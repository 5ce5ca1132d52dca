"""Stand-ins for the few CUDA calls of a library that would otherwise run on a CPU. On a GPU they change nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance.core.declaration import Shard


@contextlib.contextmanager
def current_device(shard: Shard) -> Iterator[None]:
    """On a CPU, make ``torch.cuda.current_device()`` return the shard's device."""

    def device() -> torch.device:
        return shard.device

    with contextlib.ExitStack() as patches:
        if shard.device.type != "cuda":
            patches.enter_context(mock.patch.object(torch.cuda, "current_device", device))
        yield


@contextlib.contextmanager
def pinned_copies(shard: Shard) -> Iterator[None]:
    """On a CPU, make ``torch.tensor`` ignore ``pin_memory``, and ``Tensor.cuda`` move to the shard's device."""
    tensor = torch.tensor

    def unpinned(*arguments: Any, pin_memory: bool = False, **keywords: Any) -> Tensor:
        return tensor(*arguments, **keywords)

    def moved(self: Tensor, non_blocking: bool = False) -> Tensor:
        return self.to(shard.device, non_blocking=non_blocking)

    with contextlib.ExitStack() as patches:
        if shard.device.type != "cuda":
            patches.enter_context(mock.patch.object(torch, "tensor", unpinned))
            patches.enter_context(mock.patch.object(Tensor, "cuda", moved))
        yield
