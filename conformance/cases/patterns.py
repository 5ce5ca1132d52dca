"""The shapes of rows, the choice of targets, which tokens are ignored, and upstream gradients.

All in numpy, from one generator: its bits depend on no device, thread count or torch setting.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class RowSource:
    """What a pattern draws on: ``count`` rows of real classes, and the shards' non-empty ranges."""

    rng: np.random.Generator
    count: int
    classes: int
    shards: list[tuple[int, int]]
    scale: float
    group: int

    def noise(self) -> Array:
        return self.rng.standard_normal((self.count, self.classes))

    def cycle(self, values: Any) -> Array:
        """One value for each row, going round ``values``."""
        return np.resize(np.asarray(values), self.count)

    @property
    def edges(self) -> list[int]:
        """Every shard's last and first column, from the far end, so that few rows reach the highest ids."""
        return [column for start, stop in reversed(self.shards) for column in (stop - 1, start)]

    @property
    def owner(self) -> Array:
        return np.repeat(np.arange(len(self.shards)), [stop - start for start, stop in self.shards])


def row_source(
    rng: np.random.Generator, count: int, edges: list[int], classes: int, scale: float, group: int
) -> RowSource:
    ranges = [(start, min(stop, classes)) for start, stop in itertools.pairwise(edges)]
    return RowSource(rng, count, classes, [(start, stop) for start, stop in ranges if stop > start], scale, group)


def _normal(c: RowSource) -> Array:
    return c.noise().clip(-6, 6) * c.scale


def _classic(c: RowSource) -> Array:
    """The usual test's very numbers, which are torch's."""
    generator = torch.Generator().manual_seed(1234 + c.group)
    return (
        torch.randn(c.count, c.classes, generator=generator, dtype=torch.float32, device="cpu").double().numpy()
        * c.scale
    )


def _flat(c: RowSource) -> Array:
    return np.zeros((c.count, c.classes)) + c.cycle([-20, 0, 7.5, -100, 100])[:, None]


def _edge_peak(c: RowSource) -> Array:
    rows = c.noise() - 40
    rows[np.arange(c.count), c.rng.choice(c.edges, c.count)] = 0
    return rows


def _flat_tail(c: RowSource) -> Array:
    rows = np.zeros((c.count, c.classes)) - c.cycle([200, 12, 17, 5, 40, 95, 9])[:, None]
    rows[np.arange(c.count), c.rng.integers(c.classes, size=c.count)] = 0
    return rows


def _ties(c: RowSource) -> Array:
    rows = _normal(c)
    top = rows.max(1) + 1
    for (start, stop), _ in itertools.product(c.shards, range(2)):
        rows[np.arange(c.count), c.rng.integers(start, stop, size=c.count)] = top
    return rows


def _distant_maxima(c: RowSource) -> Array:
    steps = c.rng.permuted(np.tile(np.arange(len(c.shards)), (c.count, 1)), axis=1)
    return _normal(c) - steps[:, c.owner] * c.cycle([300, 8, 100, 20])[:, None]


def _rising(c: RowSource) -> Array:
    """A maximum that moves from block to block, as an online softmax must follow."""
    return c.noise() + np.linspace(0, 1, c.classes) * c.cycle([10, -10, 300, -300])[:, None]


def decades(count: int) -> Array:
    return 10.0 ** (np.arange(count) % 9)


def _trained(c: RowSource) -> Array:
    """A few likely classes over a long tail, from unsure rows to those whose loss rounds to 0."""
    rows = -c.rng.gamma(4, 2, (c.count, c.classes))
    rows[np.arange(c.count), c.rng.integers(c.classes, size=c.count)] = c.cycle([0, 5, 12, 18, 30])
    return rows


def _hide(c: RowSource, hidden: Array, fill: float = -math.inf) -> Array:
    hidden[hidden.all(1), -1] = False
    return np.where(hidden, fill, _normal(c))


def _masked_shard(c: RowSource) -> Array:
    part = c.owner if len(c.shards) > 1 else np.arange(c.classes) * 2 // c.classes
    chosen = c.cycle(range(part.max() + 1))[:, None]
    all_others = (np.arange(c.count) % 3 == 2)[:, None]
    return _hide(c, (part == chosen) != all_others)


def _masked_blocks(c: RowSource) -> Array:
    """Three live columns at one end of each shard, so that whole kernel blocks are -inf."""
    hidden = np.ones((c.count, c.classes), dtype=bool)
    for start, stop in c.shards:
        hidden[0::2, max(start, stop - 3) : stop] = False
        hidden[1::2, start : start + 3] = False
    return _hide(c, hidden)


ROWS: dict[str, Callable[[RowSource], Array]] = {
    "normal": _normal,
    "classic": _classic,
    "negative": lambda c: -np.abs(_normal(c)) / 2 - c.scale,
    "flat": _flat,
    "edge_peak": _edge_peak,
    "flat_tail": _flat_tail,
    "ties": _ties,
    "distant_maxima": _distant_maxima,
    "rising": _rising,
    "trained": _trained,
    "whole_numbers": lambda c: _normal(c).round(),
    "zeros": lambda c: np.zeros((c.count, c.classes)),
    "decades": lambda c: c.noise() + decades(c.count)[:, None],
    "masked_columns": lambda c: _hide(c, c.rng.random((c.count, c.classes)) < 0.4),
    "masked_shard": _masked_shard,
    "masked_blocks": _masked_blocks,
    # Rounding to the case's dtype saturates, which makes this the dtype's lowest finite value.
    "lowest_columns": lambda c: _hide(c, c.rng.random((c.count, c.classes)) < 0.4, np.finfo(np.float64).min),
}

TARGETS: dict[str, Callable[[RowSource, Array], Array]] = {
    "random": lambda c, rows: c.rng.integers(c.classes, size=c.count),
    "edges": lambda c, rows: c.cycle(c.edges),
    "winner": lambda c, rows: rows.argmax(1),
    "loser": lambda c, rows: np.where(np.isfinite(rows), rows, math.inf).argmin(1),
    "first_shard": lambda c, rows: c.rng.integers(*c.shards[0], size=c.count),
    "last_shard": lambda c, rows: c.rng.integers(*c.shards[-1], size=c.count),
    "same": lambda c, rows: c.cycle([c.classes - 1]),
    "zero": lambda c, rows: c.cycle([0]),
    "frequent": lambda c, rows: (c.rng.zipf(1.3, c.count) - 1) % c.classes,
    "ascending": lambda c, rows: np.sort(c.rng.integers(c.classes, size=c.count)),
}


def targets(c: RowSource, kind: str, rows: Array) -> Array:
    """Class ids of this kind, moved to a random live column wherever they fall on a masked one."""
    chosen, lowest = TARGETS[kind](c, rows).astype(np.int64), np.finfo(np.float64).min
    for row in np.flatnonzero(rows[np.arange(c.count), chosen] <= lowest):
        chosen[row] = c.rng.choice(np.flatnonzero(rows[row] > lowest))
    return chosen


def soft_labels(c: RowSource, kind: str) -> Array:
    """Sparse distributions over the classes, or such as training makes."""
    labels = c.rng.random((c.count, c.classes)) * (c.rng.random((c.count, c.classes)) < 0.5)
    labels[np.arange(c.count), c.rng.integers(c.classes, size=c.count)] += 1
    if kind == "one_hot":
        labels = np.where(labels == labels.max(1, keepdims=True), 1.0, 0.0)
    if kind == "teacher":  # dense, and mostly tiny
        labels = np.exp(4 * c.noise().clip(-4, 4))
    mass = c.cycle([0.5, 1, 0, 2, 0.9, 0.01])[:, None] if kind == "unnormalised" else 1  # as after a top k, or a mask
    return labels / labels.sum(1, keepdims=True) * mass


def _some(rng: np.random.Generator, count: int) -> Array:
    # Ever more likely along the tokens, so that token shards keep different numbers of them.
    ignored = rng.random(count) < np.linspace(0.05, 0.7, count)
    ignored[-1:], ignored[:1] = True, False
    return ignored


def _turns(rng: np.random.Generator, count: int) -> Array:
    """Stretches of very different lengths, as a conversation's prompts and answers are."""
    ends = np.sort(rng.integers(max(count, 1), size=6))
    return np.searchsorted(ends, np.arange(count), side="right") % 2 == 0 if count > 1 else np.zeros(count, dtype=bool)


IGNORED: dict[str, Callable[[np.random.Generator, int], Array]] = {
    "some": _some,
    "first_half": lambda rng, count: np.arange(count) < count * 0.6,
    "all": lambda rng, count: np.ones(count, dtype=bool),
    "prompt": lambda rng, count: np.arange(count) < count * 0.39,
    "tail": lambda rng, count: np.arange(count) >= max(1, count * 0.15),
    "all_but_the_last": lambda rng, count: np.arange(count) < count - 1,
    "only_the_last": lambda rng, count: (np.arange(count) == count - 1) & (count > 1),
    "turns": _turns,
}


def ignored(kind: str | float, rng: np.random.Generator, count: int) -> Array:
    """By the name of a pattern; or the first tokens, up to this part of them, with one kept at least."""
    return (
        IGNORED[kind](rng, count) if isinstance(kind, str) else np.arange(count) < min(round(kind * count), count - 1)
    )


def _with_ends(values: Array, end: float) -> Array:
    values.reshape(-1)[:1] = values.reshape(-1)[-1:] = end
    return values


# From values of either sign between 0.5 and 2, and some zeros.
UPSTREAM: dict[str, Callable[[np.random.Generator, Array], Array]] = {
    "random": lambda rng, values: values,
    "unit": lambda rng, values: np.ones_like(values),
    "tiny": lambda rng, values: np.full_like(values, 2.0**-12),
    "minute": lambda rng, values: values * 10.0 ** -rng.integers(6, 20, values.shape),
    "large": lambda rng, values: values * 1024,
    "positive": lambda rng, values: np.abs(values) + (values == 0),
    "negative": lambda rng, values: -np.abs(values) - (values == 0),
    "zero": lambda rng, values: np.zeros_like(values),
    "constant": lambda rng, values: np.full_like(values, 1 / 3),
    "mask": lambda rng, values: np.where((values > 0) | (values.size == 1), 1.0, 0.0),
    "sparse": lambda rng, values: values * ((rng.random(values.shape) < 0.15) | (values.size == 1)),
    "wide": lambda rng, values: values * 10 ** rng.uniform(-4, 2, values.shape),
    "nearly_unit": lambda rng, values: 1 + np.abs(values) * 2.0**-13,
    # What a look at its ends, or at its sum, would take for all ones or all zeros.
    "unit_at_the_ends": lambda rng, values: _with_ends(values, 1),
    "zero_at_the_ends": lambda rng, values: _with_ends(values, 0),
    "centred": lambda rng, values: np.linspace(-1, 1, values.size).round().reshape(values.shape),
    "scaled": lambda rng, values: np.full_like(values, 2.0**15),
}
