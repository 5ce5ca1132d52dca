"""Pairwise testing: a few combinations of settings ("rows"), among which every pair of values occurs.

Written here because its rows are released test cases, which must not change with a library's version.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_CANDIDATES = 30


def pairwise(factors: Mapping[str, Sequence[Any]], allowed: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
    """Return a few combinations of ``factors`` (name -> possible values), aiming to cover each allowed pair of values.

    Each round draws a fixed number of rows that ``allowed`` accepts, and keeps the one that covers the most new pairs.
    The search ends after ten rounds in all have added nothing. The result is deterministic.
    """
    stream = _random_rows(factors, seed=0)
    covered: set[object] = set()
    rows, fruitless_rounds = [], 0
    while fruitless_rounds < 10:
        row = max(itertools.islice(filter(allowed, stream), _CANDIDATES), key=lambda row: len(_pairs(row) - covered))
        if _pairs(row) <= covered:
            fruitless_rounds += 1
        else:
            covered |= _pairs(row)
            rows.append(row)
    return rows


def _pairs(row: dict[str, Any]) -> set[object]:
    return set(itertools.combinations(row.items(), 2))


def scattered(
    factors: Mapping[str, Sequence[Any]], allowed: Callable[[dict[str, Any]], bool], count: int
) -> list[dict[str, Any]]:
    """Return ``count`` allowed rows from a fixed random stream, for faults that need three or more choices at once."""
    return list(itertools.islice(filter(allowed, _random_rows(factors, seed=1)), count))


def _random_rows(factors: Mapping[str, Sequence[Any]], seed: int) -> Iterator[dict[str, Any]]:
    stream = random.Random(seed)  # only `random()` is promised to stay the same across Python versions
    while True:
        yield {name: levels[int(stream.random() * len(levels))] for name, levels in factors.items()}
