"""Ids of test cases, such as ``vocab-w2of4-bf16-edge_targets``, and the groups of ranks that their "w2of4" names."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from conformance.core.errors import UsageError

_RANKS = r"w(?P<size>\d{1,9})(?:of(?P<world>\d{1,9})(?P<strided>s?))?"
_ID = rf"(?P<prefix>\w+)-(?P<ranks>{_RANKS})-(?P<dtype>\w+)-(?P<family>\w+)"


@dataclass(frozen=True)
class Grouping:
    """A division of ``world`` ranks into groups of ``size``, which all run a case at once on different values.

    A group has consecutive ranks, or with ``strided`` every ``world // size``-th rank.
    """

    world: int
    size: int
    strided: bool = False

    @classmethod
    def read(cls, text: str) -> Self | None:
        """Parse "w4", "w2of4" or the strided "w2of4s". Return None for any other text."""
        found = re.fullmatch(_RANKS, text)
        return found and cls(int(found["world"] or found["size"]), int(found["size"]), bool(found["strided"]))

    @property
    def members(self) -> list[list[int]]:
        """The global ranks of each group."""
        count = self.world // self.size
        if self.strided:
            return [list(range(first, self.world, count)) for first in range(count)]
        return [list(range(first, first + self.size)) for first in range(0, self.world, self.size)]

    @property
    def whole(self) -> bool:
        """Whether there is one group, which has all the ranks."""
        return self.size == self.world

    def locate(self, rank: int) -> tuple[int, int]:
        """Return the index of the group that has this global rank, and the rank's index within that group."""
        return next((index, ranks.index(rank)) for index, ranks in enumerate(self.members) if rank in ranks)

    def __str__(self) -> str:
        return f"w{self.size}" if self.whole else f"w{self.size}of{self.world}{'s' if self.strided else ''}"


def groupings(world: int) -> Iterator[Grouping]:
    """Yield each division of ``world`` ranks into equal groups, consecutive or strided, the whole world first."""
    yield Grouping(world, world)
    for size in range(world - 1, 0, -1):
        if world % size == 0:
            yield Grouping(world, size)
            if size > 1:
                yield Grouping(world, size, strided=True)


def meshes(ranks: int, dims: Sequence[str]) -> list[dict[str, int]]:
    """Return the shape of every device mesh of ``ranks`` ranks over ``dims``, starting with (1, ..., ``ranks``)."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    shapes = itertools.product(divisors, repeat=len(dims))
    return [dict(zip(dims, shape, strict=True)) for shape in shapes if math.prod(shape) == ranks]


@dataclass(frozen=True)
class CaseId:
    prefix: str  # how a loss's input is sharded and whether it includes the LM head, or "trainer"
    grouping: Grouping
    dtype: str
    family: str  # the kind of input, such as "edge_targets"

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(_ID, text.strip())
        grouping = Grouping.read(found["ranks"]) if found else None
        if found is None or grouping is None:
            raise UsageError(f"{text!r} is not a case id; they look like vocab-w2-bf16-edge_targets")
        return cls(found["prefix"], grouping, found["dtype"], found["family"])

    @classmethod
    def ending(cls, text: str) -> tuple[str, Self] | None:
        """Split "<text>-<case id>" into the text and the parsed id. Return None if no case id ends it."""
        found = re.fullmatch(rf"(?s)(?P<before>.*)-(?P<id>{_ID})", text)
        return found and (found["before"], cls.parse(found["id"]))

    @property
    def parts(self) -> tuple[str, str, str, str]:
        return self.prefix, str(self.grouping), self.dtype, self.family

    def __str__(self) -> str:
        return "-".join(self.parts)
