"""What the declarations of a loss and of a training step share, and the shard that both functions are called with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


@dataclass(frozen=True)
class Shard:
    """The argument that tells your function which process group it runs in, and which part of the input it holds."""

    group: ProcessGroup  # the process group to use; for a loss it is often not the default one
    rank: int  # this process's rank within `group`
    world_size: int  # the size of `group`
    device: torch.device  # where the inputs are
    start: int  # the first class that this rank holds; in the "sequence" layout, the first position
    stop: int  # one past the last such class or position
    total: int  # how many there are on all ranks together, padding included
    mesh: DeviceMesh | None = None  # the device mesh, in the "mesh" and "batch" layouts and for a trainer
    steps: torch.Tensor | None = None  # the global position of each local one, in the "batch" layout and for a trainer


@dataclass(frozen=True, eq=False, kw_only=True)
class Declaration(ABC):
    """A user's function, with the keywords of its decorator. Calling this object calls the function."""

    # The fields that may hold the user's code, which only the ranks run.
    CODE: ClassVar[tuple[str, ...]] = ("function", "setup", "context")

    function: Callable[..., Any]
    name: str
    supports: frozenset[str]
    mesh_dims: frozenset[str]
    dtypes: frozenset[str]
    devices: frozenset[str]
    world_sizes: frozenset[int] | None
    setup: Callable[[Shard], Any] | None
    context: Callable[[Shard], AbstractContextManager[Any]] | None
    env: Mapping[str, str]
    cpu_env: Mapping[str, str]
    imports: tuple[str, ...]
    note: str | None

    @property
    @abstractmethod
    def case_prefix(self) -> str:
        """The first word of its case ids, such as "vocab" in ``vocab-w2-fp32-classic``."""

    @property
    def first_dtype(self) -> str:
        """The first of fp32, bf16, fp16 and fp64 that is declared."""
        return next(dtype for dtype in DTYPES if dtype in self.dtypes)

    def runs_at(self, world_size: int) -> bool:
        return self.world_sizes is None or world_size in self.world_sizes

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


D = TypeVar("D", bound=Declaration)
