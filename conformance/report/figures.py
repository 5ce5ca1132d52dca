"""Where the marks of the page's two figures go, as fractions of a figure's width and height."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.report.model import CaseRun

COLOURS = {"fp32": "#0969da", "bf16": "#bc4c00", "fp16": "#8250df", "fp64": "#1a7f37"}
SCALES = {"1": 1, "3-5": 5, "30": 30, "1000": 1000, "largest": math.inf}  # each column, by its greatest scale
_DECADES = 3  # either side of the tolerance; whatever lies further is drawn at the edge


@dataclass(frozen=True)
class Point:
    across: float
    down: float
    colour: str
    title: str


def levels() -> Iterator[tuple[str, float]]:
    for power in range(-_DECADES, _DECADES + 1):
        yield "tolerance" if power == 0 else f"{10**power:g}" + "+" * (power == _DECADES), _down(10**power)


def points(runs: Sequence[CaseRun]) -> Iterator[Point]:
    """Each case's largest error over its tolerance, by scale and dtype."""
    for run in runs:
        shares = [result.share for result in run.results if result.share is not None]
        if shares and run.dtype in COLOURS:
            column = next(index for index, limit in enumerate(SCALES.values()) if run.scale <= limit)
            within = 0.14 + 0.2 * list(COLOURS).index(run.dtype) + zlib.crc32(run.case.encode()) % 100 / 1000
            title = f"{run.case}: {max(shares):.3g}"
            yield Point((column + within) / len(SCALES), _down(max(shares)), COLOURS[run.dtype], title)


def stretches(grid: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
    """The row, first column and length of each stretch of wrong cells in a failure's map."""
    for row, packed in enumerate(grid["rows"]):
        for found in re.finditer("1+", f"{int(packed, 16):0{grid['columns']}b}"):
            yield row, found.start(), len(found[0])


def _down(share: float) -> float:
    decades = max(-_DECADES, min(_DECADES, math.log10(max(share, 1e-9))))
    return (_DECADES - decades) / (2 * _DECADES)
