"""Named patterns for rows of logits, targets, ignored tokens and upstream gradients.

All but "classic" draw from one numpy generator, whose values depend on no device, thread count or torch setting.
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
LOWEST = float(np.finfo(np.float64).min)


@dataclass(frozen=True)
class RowSource:
    """The generator and sizes for drawing ``[count, classes]`` logits: a row for each token, without padding.

    ``shards`` has the ``(start, stop)`` columns of each non-empty shard. ``group`` numbers the group of ranks.
    """

    rng: np.random.Generator
    count: int
    classes: int
    shards: list[tuple[int, int]]
    scale: float
    group: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.classes

    def noise(self) -> Array:
        return self.rng.standard_normal(self.shape)

    def cycle(self, values: Any) -> Array:
        """Return ``[count]`` values, one for each row, by repeating ``values``."""
        return np.resize(np.asarray(values), self.count)

    @property
    def edges(self) -> list[int]:
        """The last and first column of each shard, last shard first, so that even a few rows reach the highest ids."""
        return [column for start, stop in reversed(self.shards) for column in (stop - 1, start)]

    @property
    def owner(self) -> Array:
        """For each class, the index in ``shards`` of the shard that holds it."""
        return np.repeat(np.arange(len(self.shards)), [stop - start for start, stop in self.shards])


def _normal(source: RowSource) -> Array:
    return source.noise().clip(-6, 6) * source.scale


def _classic(source: RowSource) -> Array:
    """Draw the logits that libraries' own tests commonly use: ``torch.randn`` with seed 1234 (plus ``group``)."""
    generator = torch.Generator().manual_seed(1234 + source.group)
    rows = torch.randn(source.shape, generator=generator, dtype=torch.float32, device="cpu")
    return rows.double().numpy() * source.scale


def _flat(source: RowSource) -> Array:
    return np.zeros(source.shape) + source.cycle([-20, 0, 7.5, -100, 100])[:, None]


def _edge_peak(source: RowSource) -> Array:
    rows = source.noise() - 40
    rows[np.arange(source.count), source.rng.choice(source.edges, source.count)] = 0
    return rows


def _flat_tail(source: RowSource) -> Array:
    rows = np.zeros(source.shape) - source.cycle([200, 12, 17, 5, 40, 95, 9])[:, None]
    rows[np.arange(source.count), source.rng.integers(source.classes, size=source.count)] = 0
    return rows


def _ties(source: RowSource) -> Array:
    rows = _normal(source)
    top = rows.max(1) + 1
    for (start, stop), _ in itertools.product(source.shards, range(2)):
        rows[np.arange(source.count), source.rng.integers(start, stop, size=source.count)] = top
    return rows


def _distant_maxima(source: RowSource) -> Array:
    """Draw rows in which the shards lie at different levels, 8 to 300 apart, in a random order."""
    levels = source.rng.permuted(np.tile(np.arange(len(source.shards)), (source.count, 1)), axis=1)
    return _normal(source) - levels[:, source.owner] * source.cycle([300, 8, 100, 20])[:, None]


def _rising(source: RowSource) -> Array:
    """Draw rows that rise or fall along the classes, so that an online softmax must track a moving maximum."""
    return source.noise() + np.linspace(0, 1, source.classes) * source.cycle([10, -10, 300, -300])[:, None]


def decades(count: int) -> Array:
    """Return ``count`` powers of ten, cycling from 1 to 1e8."""
    return 10.0 ** (np.arange(count) % 9)


def _trained(source: RowSource) -> Array:
    """Draw rows like a trained model's: a peak over a long tail, from unsure rows to those whose loss rounds to 0."""
    rows = -source.rng.gamma(4, 2, source.shape)
    peaks = source.rng.integers(source.classes, size=source.count)
    rows[np.arange(source.count), peaks] = source.cycle([0, 5, 12, 18, 30])
    return rows


def _certain(source: RowSource) -> Array:
    """Draw normal rows, of which the first half have one class so far ahead that its loss is exactly 0."""
    rows, sure = _normal(source), np.arange(source.count // 2)
    rows[sure, source.rng.integers(source.classes, size=len(sure))] += 200 * source.scale
    return rows


def _with_mask(source: RowSource, hidden: Array, fill: float = -math.inf) -> Array:
    """Draw normal logits with ``fill`` where ``hidden`` is set. A fully hidden row keeps its last column."""
    hidden[hidden.all(1), -1] = False
    return np.where(hidden, fill, _normal(source))


def _masked_shard(source: RowSource) -> Array:
    """Draw rows with one shard at -inf, or in every third row all but one. A single shard counts as two halves."""
    part = source.owner if len(source.shards) > 1 else np.arange(source.classes) * 2 // source.classes
    chosen = source.cycle(range(part.max() + 1))[:, None]
    all_others = (np.arange(source.count) % 3 == 2)[:, None]
    return _with_mask(source, (part == chosen) != all_others)


def _masked_blocks(source: RowSource) -> Array:
    """Draw rows with only three finite columns at one end of each shard, so that whole kernel blocks are -inf."""
    hidden = np.ones(source.shape, dtype=bool)
    for start, stop in source.shards:
        hidden[0::2, max(start, stop - 3) : stop] = False
        hidden[1::2, start : start + 3] = False
    return _with_mask(source, hidden)


ROWS: dict[str, Callable[[RowSource], Array]] = {
    "normal": _normal,
    "classic": _classic,
    "negative": lambda source: -np.abs(_normal(source)) / 2 - source.scale,
    "flat": _flat,
    "edge_peak": _edge_peak,
    "flat_tail": _flat_tail,
    "ties": _ties,
    "distant_maxima": _distant_maxima,
    "rising": _rising,
    "trained": _trained,
    "certain": _certain,
    "whole_numbers": lambda source: _normal(source).round(),
    "zeros": lambda source: np.zeros(source.shape),
    "decades": lambda source: source.noise() + decades(source.count)[:, None],
    "masked_columns": lambda source: _with_mask(source, source.rng.random(source.shape) < 0.4),
    "masked_shard": _masked_shard,
    "masked_blocks": _masked_blocks,
    # Rounding to the case's dtype saturates, which makes this the dtype's lowest finite value.
    "lowest_columns": lambda source: _with_mask(source, source.rng.random(source.shape) < 0.4, LOWEST),
}

TARGETS: dict[str, Callable[[RowSource, Array], Array]] = {
    "random": lambda source, rows: source.rng.integers(source.classes, size=source.count),
    "edges": lambda source, rows: source.cycle(source.edges),
    "winner": lambda source, rows: rows.argmax(1),
    "loser": lambda source, rows: np.where(np.isfinite(rows), rows, math.inf).argmin(1),
    "first_shard": lambda source, rows: source.rng.integers(*source.shards[0], size=source.count),
    "last_shard": lambda source, rows: source.rng.integers(*source.shards[-1], size=source.count),
    "same": lambda source, rows: source.cycle([source.classes - 1]),
    "zero": lambda source, rows: source.cycle([0]),
    "frequent": lambda source, rows: (source.rng.zipf(1.3, source.count) - 1) % source.classes,
    "ascending": lambda source, rows: np.sort(source.rng.integers(source.classes, size=source.count)),
}


def targets(source: RowSource, kind: str, rows: Array) -> Array:
    """Draw ``[count]`` class ids by ``TARGETS[kind]``, moving any on a masked column to a random unmasked one."""
    chosen = TARGETS[kind](source, rows).astype(np.int64)
    for row in np.flatnonzero(rows[np.arange(source.count), chosen] <= LOWEST):
        chosen[row] = source.rng.choice(np.flatnonzero(rows[row] > LOWEST))
    return chosen


def soft_labels(source: RowSource, kind: str) -> Array:
    """Draw ``[count, classes]`` target probabilities.

    ``kind`` is "sparse", "one_hot", "teacher" (dense) or "unnormalised" (sparse, with row sums from 0 to 2).
    """
    labels = source.rng.random(source.shape) * (source.rng.random(source.shape) < 0.5)
    labels[np.arange(source.count), source.rng.integers(source.classes, size=source.count)] += 1
    if kind == "one_hot":
        labels = np.where(labels == labels.max(1, keepdims=True), 1.0, 0.0)
    if kind == "teacher":  # dense, and mostly tiny
        labels = np.exp(4 * source.noise().clip(-4, 4))
    # As after a top k, or a mask.
    mass = source.cycle([0.5, 1, 0, 2, 0.9, 0.01])[:, None] if kind == "unnormalised" else 1
    return labels / labels.sum(1, keepdims=True) * mass


def _some(rng: np.random.Generator, count: int) -> Array:
    # Later tokens are ignored more often, so that token shards keep different numbers of tokens.
    ignored = rng.random(count) < np.linspace(0.05, 0.7, count)
    ignored[-1:], ignored[:1] = True, False
    return ignored


def _turns(rng: np.random.Generator, count: int) -> Array:
    """Ignore alternating stretches of very different lengths, like the prompts of a conversation."""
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


def ignored(source: RowSource, kind: str | float | None) -> Array:
    """Return a ``[count]`` bool mask of the ignored tokens.

    ``kind`` is a key of ``IGNORED``, the fraction of leading tokens to ignore (which always keeps one), or None.
    """
    if isinstance(kind, str):
        return IGNORED[kind](source.rng, source.count)
    return np.arange(source.count) < min(round((kind or 0) * source.count), source.count - 1)


def _with_ends(values: Array, end: float) -> Array:
    values.reshape(-1)[:1] = values.reshape(-1)[-1:] = end
    return values


# Each pattern maps random values (either sign, magnitude 0.5 to 2, some zeros) to an upstream gradient.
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
    # These catch a loss that tests for all ones or all zeros by looking only at the ends, or at the sum.
    "unit_at_the_ends": lambda rng, values: _with_ends(values, 1),
    "zero_at_the_ends": lambda rng, values: _with_ends(values, 0),
    "centred": lambda rng, values: np.linspace(-1, 1, values.size).round().reshape(values.shape),
    "scaled": lambda rng, values: np.full_like(values, 2.0**15),
}
