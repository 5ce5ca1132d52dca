"""The JSON report. ``docs/reports.md`` describes it; keys may be added, but never changed or removed."""

import json
import math
from typing import Any

from conformance.report.model import Report

SCHEMA = 1


def to_dict(report: Report) -> dict[str, Any]:
    return _finite(
        {
            "schema": SCHEMA,
            "ok": report.ok,
            "complete": report.complete,
            "problems": report.problems,
            "notes": report.notes,
            "environment": report.environment | {"worlds": worlds(report)},
            "results": [vars(result) for result in report.results],
            "cases": [{key: value for key, value in vars(run).items() if key != "results"} for run in report.runs],
        }
    )


def dumps(report: Report) -> str:
    """A line for each result and case, so that two reports can be compared as text."""
    fields = []
    for key, value in to_dict(report).items():
        rows = ",\n".join(map(json.dumps, value)) if key in ("results", "cases") else None
        fields.append(f'"{key}": ' + (json.dumps(value) if rows is None else f"[\n{rows}\n]"))
    return "{\n" + ",\n".join(fields) + "\n}\n"


def worlds(report: Report) -> list[dict[str, Any]]:
    """Which back end and device ran each number of ranks."""
    seen = {(run.ranks, r.backend, r.device) for run in report.runs for r in run.results[:1] if r.backend}
    return [dict(zip(("world_size", "backend", "device"), world, strict=True)) for world in sorted(seen)]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they go as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
