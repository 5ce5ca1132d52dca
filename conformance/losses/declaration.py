"""The declaration of a loss, which ``conformance.adapter`` makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from conformance.core.declaration import Declaration

REDUCTIONS = ("none", "mean", "sum")
MESH_DIMS = ("dp", "sp", "tp")

SplitRule = Callable[[int, int], Sequence[int]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapter(Declaration):
    """What ``@adapter`` returns. Calling it calls your ``function``, and each keyword of ``adapter`` is a field."""

    layout: str  # as it was declared, so "linear" stands for "vocab" with a linear head
    operation: str
    head: str
    reductions: frozenset[str]
    returns: tuple[str, ...]
    conventions: Mapping[str, str]
    groups: str
    split: SplitRule | None

    @property
    def case_prefix(self) -> str:
        return case_prefix(self.layout, self.head)


def case_prefix(layout: str, head: str) -> str:
    """Return the first word of a loss's case ids, such as "vocab" or "batch_linear". "vocab_linear" is "linear"."""
    if head in ("logits", layout):
        return layout
    return head if layout == "vocab" else f"{layout}_{head}"


def layout_and_head(prefix: str) -> tuple[str, str]:
    """Split the first word of a loss's case id, such as "batch_linear", into its layout and its head."""
    layout, _, head = ("vocab_linear" if prefix == "linear" else prefix).partition("_")
    return layout, head or "logits"


def chunk_sizes(total: int, parts: int) -> tuple[int, ...]:
    """Return the sizes that ``torch.chunk`` and DTensor split into: full chunks, then the rest, then empty ones."""
    size = -(-total // parts)
    return tuple(max(0, min(size, total - part * size)) for part in range(parts))
