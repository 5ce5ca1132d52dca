"""A case: plain data that names one input, and how it is spread over ranks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

NON_CONTIGUOUS = ("transposed", "class_major", "sliced", "stepped", "shifted", "broadcast", "row_broadcast")


@dataclass(frozen=True)
class Grouping:
    """``world`` ranks in groups of ``size``. Every group runs the case at once, on values of its own."""

    world: int
    size: int
    strided: bool = False

    @property
    def members(self) -> list[list[int]]:
        count = self.world // self.size
        if self.strided:
            return [list(range(first, self.world, count)) for first in range(count)]
        return [list(range(first, first + self.size)) for first in range(0, self.world, self.size)]

    def locate(self, rank: int) -> tuple[int, int]:
        """Which group a global rank is in, and its rank there."""
        return next((index, ranks.index(rank)) for index, ranks in enumerate(self.members) if rank in ranks)

    def __str__(self) -> str:
        if self.size == self.world:
            return f"w{self.size}"
        return f"w{self.size}of{self.world}{'s' if self.strided else ''}"


@dataclass(frozen=True)
class FileBlock:
    """Rows ``start:stop`` of a user's file."""

    path: str
    start: int
    stop: int
    ignored: int  # how many of them have the target -100


@dataclass(frozen=True)
class Case:
    """The table fills in the first fields; ``fitting.fit`` settles the rest for one adapter."""

    name: str
    layout: str = "vocab"
    grouping: Grouping = Grouping(1, 1)
    dtype: str = "fp32"

    tokens: tuple[int, ...] = (5, 7)
    width: int = 11  # classes per rank, unless `classes` gives the whole vocabulary
    classes: int | None = None
    hidden: int = 24  # the width of the hidden states, in the linear layout
    split: str = "even"  # or ragged, empty_first, empty_last
    padding: str | None = None  # few, shard, aligned
    copies: int = 1  # the ranks repeat the first token axis, to reach sizes that the oracle cannot

    rows: str = "normal"  # see patterns.ROWS
    scale: float = 1.0  # inf: as large as the dtype allows
    offset: int = 0  # the sign of the dtype's large offset
    targets: str = "random"  # see patterns.TARGETS, or "soft"
    ignored: str | None = None  # see patterns.IGNORED
    int32: bool = False
    file: FileBlock | None = None

    options: Mapping[str, float | int | bool] = field(default_factory=dict)  # True stands for a tensor
    optional: bool = False  # run without whatever the adapter doesn't declare
    reduction: str = "none"
    upstream: str = "random"  # or unit, large, tiny
    only_output: str | None = None  # back-propagate through this returned value alone

    memory: str = "plain"  # see memory.place
    target_memory: str = "plain"
    upstream_memory: str = "plain"
    mode: str = "train"  # or no_grad, frozen, frozen_hidden, frozen_weight, autocast
    probe: str | None = None  # reuse, bad_target
    bad_id: str | None = None  # see inputs._bad_id
    watched: bool = False  # whether it has the check `device`
    patience: int = 1  # a multiple of the timeout

    mesh: Mapping[str, int] = field(default_factory=dict)  # size by dimension name
    mesh_shards: frozenset[str] = frozenset()  # the dimensions that place their input as Shard
    class_sizes: tuple[int, ...] = ()
    token_sizes: tuple[tuple[int, ...], ...] = ()  # shard sizes of the leading token axes that are split
    vocab_size: int | None = None
    returns: tuple[str, ...] = ("loss",)
    conventions: Mapping[str, str] = field(default_factory=dict)
    note: str | None = None

    @property
    def id(self) -> str:
        return f"{self.layout}-{self.grouping}-{self.dtype}-{self.name}"

    @property
    def world_size(self) -> int:
        return self.grouping.size

    @property
    def class_edges(self) -> list[int]:
        return [0, *itertools.accumulate(self.class_sizes)]

    @property
    def real_classes(self) -> int:
        return self.vocab_size or sum(self.class_sizes)

    @property
    def differentiates(self) -> bool:
        return self.mode not in ("no_grad", "frozen")

    @property
    def narrow_dtype(self) -> str | None:
        """The 16-bit dtype to which a correct loss may round here, if any."""
        if self.dtype in ("bf16", "fp16"):
            return self.dtype
        autocasts = self.mode == "autocast" and self.layout == "linear" and self.dtype == "fp32"
        return "bf16" if autocasts else None

    @property
    def checks(self) -> tuple[str, ...]:
        names = ("completes", "loss", "gradient", "non_mutation", "agreement", "collectives", self.probe)
        names += ("device",) if self.watched else ()  # type: ignore[assignment]
        return tuple(name for name in names if name and (name != "gradient" or self.differentiates))

    @property
    def exotic(self) -> str | None:
        """Why an implementation may refuse this input, if it may."""
        if {self.memory, self.target_memory, self.upstream_memory}.intersection(NON_CONTIGUOUS):
            return "a non-contiguous tensor"
        if self.int32:
            return "int32 targets"
        if 0 in self.tokens:
            return "an input with no tokens"
        return None if len(self.tokens) == 2 else f"{len(self.tokens) + 1}-D input"

    @property
    def traits(self) -> tuple[str, ...]:
        """Words for what sets this case apart, from which a report tells what failures share."""
        flags = {
            "several ranks": self.world_size > 1,
            "a subgroup": self.world_size < self.grouping.world,
            "16-bit input": self.dtype in ("bf16", "fp16"),
            "uneven shards": self.split != "even",
            "padding": self.vocab_size is not None,
            "-inf columns": self.rows.startswith("masked"),
            "a large scale or offset": self.scale > 10 or self.offset != 0,
            "ignored tokens": self.ignored is not None,
            "soft labels": self.targets == "soft",
            f"reduction={self.reduction}": self.reduction != "none",
            self.mode: self.mode != "train",
            str(self.exotic): self.exotic is not None,
        }
        options = [name for name in self.options if name != "ignore_index"]
        return (self.dtype, *options, *(trait for trait, holds in flags.items() if holds))
