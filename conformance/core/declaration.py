"""What users declare: an adapter around their loss, and the shard that it is called with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformance.core import ids

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

REDUCTIONS = ("none", "mean", "sum")
MESH_DIMS = ("dp", "sp", "tp")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}

SplitRule = Callable[[int, int], Sequence[int]]


@dataclass(frozen=True)
class Shard:
    """This rank's place in a case. ``rank`` and ``world_size`` are within ``group``.

    The rank holds ``start:stop`` of ``total``, padding included: of the sequence in the "sequence" layout, and of the
    classes in the others. In the "batch" layout, ``steps`` has the global position of each local position.
    """

    group: ProcessGroup
    rank: int
    world_size: int
    device: torch.device
    start: int
    stop: int
    total: int
    mesh: DeviceMesh | None = None
    steps: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """A function and its declaration. ``adapter`` makes one; calling it calls the function."""

    function: Callable[..., Any]
    name: str
    layout: str  # as it was declared, so "linear" stands for "vocab" with a linear head
    supports: frozenset[str]
    reductions: frozenset[str]
    returns: tuple[str, ...]
    conventions: Mapping[str, str]
    dtypes: frozenset[str]
    devices: frozenset[str]
    world_sizes: frozenset[int] | None
    mesh_dims: frozenset[str]
    groups: str
    split: SplitRule | None
    setup: Callable[[Shard], Any] | None
    context: Callable[[Shard], AbstractContextManager[Any]] | None
    env: Mapping[str, str]
    cpu_env: Mapping[str, str]
    imports: tuple[str, ...]
    note: str | None
    operation: str = "cross_entropy"
    head: str = "logits"

    @property
    def case_prefix(self) -> str:
        """The first word of its case ids, which names its layout and its head."""
        return ids.prefix(self.layout, self.head)

    @property
    def first_dtype(self) -> str:
        """The first of fp32, bf16, fp16 and fp64 that the adapter declares."""
        return next(dtype for dtype in DTYPES if dtype in self.dtypes)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


@dataclass(frozen=True, eq=False)
class Trainer(Adapter):
    """A training step and its declaration. ``trainer`` makes one; calling it calls the step."""

    model: Callable[[int], Any] | None = None
    batch: Callable[..., Any] | None = None
    reference: str | Callable[[Any, Any], Any] = "next_token"

    @property
    def case_prefix(self) -> str:
        return ids.TRAINER


def chunk_sizes(total: int, parts: int) -> tuple[int, ...]:
    """Return the sizes that ``torch.chunk`` and DTensor split into: full chunks, then the rest, then empty ones."""
    size = -(-total // parts)
    return tuple(max(0, min(size, total - part * size)) for part in range(parts))
