"""Values for ``@adapter(context=...)`` that patch in what a library expects: Megatron's global group, or a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance.core.declaration import Shard

GROUP_NOTE = "bridge: Megatron's global group is set directly"


def megatron_group(shard: Shard) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ``shard.group`` is Megatron's global tensor-parallel group.

    Unlike ``initialize_model_parallel``, this accepts any group, and needs no new processes for the next one.
    """
    from megatron.core import parallel_state

    return mock.patch.object(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", shard.group)


def current_device(shard: Shard) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which, on a CPU, ``torch.cuda.current_device()`` returns the shard's device."""
    if shard.device.type == "cuda":
        return contextlib.nullcontext()
    return mock.patch.object(torch.cuda, "current_device", lambda: shard.device)  # noqa: PT008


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
