"""A covering design: few rows, in which every pair of choices occurs.

Written here because its rows are released case ids, which must not move with a library's version.
"""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_CANDIDATES = 30


def pairwise(factors: Mapping[str, Sequence[Any]], allowed: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
    """Greedily pick, from a fixed stream of allowed rows, those that add most pairs, until none adds any."""
    stream = random.Random(0)  # only `random()` is promised to stay the same across Python versions

    def draw() -> dict[str, Any]:
        while True:
            row = {name: levels[int(stream.random() * len(levels))] for name, levels in factors.items()}
            if allowed(row):
                return row

    covered: set[object] = set()
    rows, barren = [], 0
    while barren < 10:
        row = max((draw() for _ in range(_CANDIDATES)), key=lambda row: len(_pairs(row) - covered))
        if _pairs(row) <= covered:
            barren += 1
        else:
            covered |= _pairs(row)
            rows.append(row)
    return rows


def _pairs(row: dict[str, Any]) -> set[object]:
    return set(itertools.combinations(row.items(), 2))


def scattered(
    factors: Mapping[str, Sequence[Any]], allowed: Callable[[dict[str, Any]], bool], count: int
) -> list[dict[str, Any]]:
    """Allowed rows from a fixed stream, for choices that matter three or more at a time."""
    stream = random.Random(1)
    rows = iter(lambda: {name: levels[int(stream.random() * len(levels))] for name, levels in factors.items()}, None)
    return list(itertools.islice(filter(allowed, rows), count))
