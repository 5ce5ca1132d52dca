"""Building and parsing case ids, such as ``vocab-w2of4-bf16-edge_targets``. No other module parses them."""

import re
from dataclasses import dataclass
from typing import Self

from conformance.core.errors import UsageError

_RANKS = r"w(?P<size>\d{1,9})(?:of(?P<world>\d{1,9})(?P<strided>s?))?"
_ID = rf"(?P<layout>\w+)-(?P<ranks>{_RANKS})-(?P<dtype>\w+)-(?P<family>\w+)"
TRAINER = "trainer"  # the first word of the ids of a training step's cases


def prefix(layout: str, head: str) -> str:
    """Return the first word of a case id, such as "vocab" or "batch_linear". "vocab_linear" is just "linear"."""
    return layout if head == "logits" or layout == head else head if layout == "vocab" else f"{layout}_{head}"


def layout_and_head(word: str) -> tuple[str, str]:
    """Split the first word of a case id into its layout and head: the inverse of ``prefix``."""
    layout, _, head = ("vocab_linear" if word == "linear" else word).partition("_")
    return layout, head or "logits"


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


@dataclass(frozen=True)
class CaseId:
    layout: str  # with the head, as `prefix` gives it
    grouping: Grouping
    dtype: str
    family: str

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(_ID, text.strip())
        if found is None or (grouping := Grouping.read(found["ranks"])) is None:
            raise UsageError(f"{text!r} is not a case id; they look like vocab-w2-bf16-edge_targets")
        return cls(found["layout"], grouping, found["dtype"], found["family"])

    @classmethod
    def ending(cls, text: str) -> tuple[str, Self] | None:
        """Split "<text>-<case id>" into the text and the parsed id. Return None if no case id ends it."""
        found = re.fullmatch(rf"(?s)(?P<before>.*)-(?P<id>{_ID})", text)
        return found and (found["before"], cls.parse(found["id"]))

    @property
    def parts(self) -> tuple[str, str, str, str]:
        return self.layout, str(self.grouping), self.dtype, self.family

    def __str__(self) -> str:
        return "-".join(self.parts)
