"""Coordinates for the HTML report's two figures: the plot of error / tolerance, and the maps of wrong elements."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.report.model import CaseRun

COLOURS = {"fp32": "#0969da", "bf16": "#bc4c00", "fp16": "#8250df", "fp64": "#1a7f37"}
SCALES = {"1": 1, "3-5": 5, "30": 30, "1000": 1000, "largest": math.inf}  # column label -> its largest scale of logits
_DECADES = 3  # either side of the tolerance; whatever lies further is drawn at the edge


@dataclass(frozen=True)
class Point:
    """One mark in the plot. ``across`` and ``down`` are fractions of the plot's width and height."""

    across: float
    down: float
    colour: str
    title: str


def levels() -> Iterator[tuple[str, float]]:
    """Yield the label and vertical position of each of the plot's grid lines."""
    for power in range(-_DECADES, _DECADES + 1):
        yield "tolerance" if power == 0 else f"{10**power:g}" + "+" * (power == _DECADES), _down(10**power)


def points(runs: Sequence[CaseRun]) -> Iterator[Point]:
    """Yield a point for each case's largest error / tolerance, in a column by logit scale, and coloured by dtype."""
    for run in runs:
        shares = [result.share for result in run.results if result.share is not None]
        if shares and run.dtype in COLOURS:
            column = next(index for index, limit in enumerate(SCALES.values()) if run.scale <= limit)
            within = 0.14 + 0.2 * list(COLOURS).index(run.dtype) + zlib.crc32(run.case.encode()) % 100 / 1000
            title = f"{run.case}: {max(shares):.3g}"
            yield Point((column + within) / len(SCALES), _down(max(shares)), COLOURS[run.dtype], title)


def stretches(grid: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
    """Yield (row, first column, length) for each run of wrong elements in ``grid``, a bitmap with rows in hex."""
    for row, packed in enumerate(grid["rows"]):
        for found in re.finditer("1+", f"{int(packed, 16):0{grid['columns']}b}"):
            yield row, found.start(), len(found[0])


def _down(share: float) -> float:
    """Convert error / tolerance to a vertical position on a log scale, from 0 at the top to 1 at the bottom."""
    decades = max(-_DECADES, min(_DECADES, math.log10(max(share, 1e-9))))
    return (_DECADES - decades) / (2 * _DECADES)
