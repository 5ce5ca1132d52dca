"""The page's two figures, as inline SVG."""

import math
import re
import zlib
from collections.abc import Sequence
from html import escape

from conformance.report.model import CaseRun, Result

_COLOURS = {"fp32": "#0969da", "bf16": "#bc4c00", "fp16": "#8250df", "fp64": "#1a7f37"}
_SCALES = {"1": 1, "3-5": 5, "30": 30, "1000": 1000, "largest": math.inf}  # each column, by its greatest scale
_DECADES = 3  # either side of the bound; whatever lies further is drawn at the edge


def error_plot(runs: Sequence[CaseRun]) -> str:
    """Each case's largest error over its bound, by scale and dtype."""
    left, top, width, height = 48, 24, 380, 210
    column = width / len(_SCALES)

    def level(share: float) -> float:
        decades = max(-_DECADES, min(_DECADES, math.log10(max(share, 1e-9))))
        return top + height * (_DECADES - decades) / (2 * _DECADES)

    marks = [f'<rect x="{left}" y="{top}" width="{width}" height="{height / 2}" fill="#ffebe9"/>']
    for power in range(-_DECADES, _DECADES + 1):
        y, label = level(10**power), "bound" if power == 0 else f"{10**power:g}" + "+" * (power == _DECADES)
        marks.append(f'<path d="M{left} {y}h{width}" stroke="{"#d1d9e0" if power else "#cf222e"}"/>')
        marks.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
    for index, label in enumerate(_SCALES):
        marks.append(
            f'<text x="{left + (index + 0.5) * column}" y="{top + height + 18}" text-anchor="middle">{label}</text>'
        )
    for index, (dtype, colour) in enumerate(_COLOURS.items()):
        marks.append(
            f'<circle cx="{left + 8 + 60 * index}" cy="9" r="4" fill="{colour}"/><text x="{left + 16 + 60 * index}" y="13">{dtype}</text>'
        )
    for run in runs:
        shares = [result.share for result in run.results if result.share is not None]
        if shares and run.dtype in _COLOURS:
            place = next(index for index, limit in enumerate(_SCALES.values()) if run.scale <= limit)
            scatter = zlib.crc32(run.case.encode()) % 100 / 1000
            x = left + column * (place + 0.14 + 0.2 * list(_COLOURS).index(run.dtype) + scatter)
            title = f"<title>{escape(run.case)}: {max(shares):.3g}</title>"
            marks.append(
                f'<circle cx="{x:.1f}" cy="{level(max(shares)):.1f}" r="2.3" fill="{_COLOURS[run.dtype]}" opacity=".55">{title}</circle>'
            )
    caption = "Each case's largest error over its bound, by the scale of its logits."
    return _figure(left + width + 4, top + height + 24, marks, caption)


def wrong_map(result: Result) -> str:
    """Where the wrong elements are, with the shard boundaries."""
    grid = (result.worst or {}).get("map")
    if not grid:
        return ""
    rows, columns = len(grid["rows"]), grid["columns"]
    width, height = 300, min(180, 14 * rows)
    marks = [f'<rect width="{width}" height="{height}" fill="#f6f8fa" stroke="#d1d9e0"/>']
    for row, packed in enumerate(grid["rows"]):
        for run in re.finditer("1+", f"{int(packed, 16):0{columns}b}"):
            at = f'x="{run.start() * width / columns:.1f}" y="{row * height / rows:.1f}"'
            marks.append(
                f'<rect {at} width="{len(run[0]) * width / columns:.1f}" height="{height / rows:.1f}" fill="#cf222e" shape-rendering="crispEdges"/>'
            )
    lines = [f"M{edge * width:.1f} 0v{height}" for edge in grid["column_edges"]]
    lines += [f"M0 {edge * height:.1f}h{width}" for edge in grid["row_edges"]]
    marks.append(f'<path d="{"".join(lines)}" stroke="#1f2328" stroke-width="1.5"/>')
    caption = f"Wrong elements in red: {escape(grid['axes'])}." + " Lines are shard boundaries." * bool(lines)
    return _figure(width, height, marks, caption)


def _figure(width: int, height: int, marks: list[str], caption: str) -> str:
    svg = f'<svg width="{width}" height="{height}" role="img" aria-label="{caption}">{"".join(marks)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"
