"""The JSON report. ``docs/reports.md`` describes it; keys may be added, but never changed or removed."""

import json
import math
import os
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.report.model import CaseRun, HostSync, Report, Result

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
    lines = []
    for key, value in to_dict(report).items():
        rows = ",\n".join(map(json.dumps, value)) if key in ("results", "cases") else None
        lines.append(f'"{key}": ' + (json.dumps(value) if rows is None else f"[\n{rows}\n]"))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load(path: str | os.PathLike[str]) -> Report:
    """A stored report, of this release or an earlier one."""
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the report {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON, or is cut short: {error}") from None
    if not isinstance(content, dict) or content.get("schema") != SCHEMA:
        raise UsageError(f"{path} is not a report of schema {SCHEMA}, which is what this release reads")
    try:
        return _report(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not a whole report: {error!r}") from None


def _report(content: dict[str, Any]) -> Report:
    def own(kind: Any, record: dict[str, Any]) -> dict[str, Any]:
        return {each.name: record[each.name] for each in fields(kind) if each.name in record}

    results = defaultdict(list)
    for record in content["results"]:
        record["share"] = None if record.get("share") is None else float(record["share"])
        results[record["implementation"], record["case"]].append(Result(**own(Result, record)))
    details = {(record["implementation"], record["case"]): record for record in content.get("cases", ())}
    runs = []
    for (implementation, case), found in results.items():
        record = {
            "ranks": found[0].world_size,
            "dtype": "",
            "scale": 1,
            "traits": (),
            "replay": "",
            "notes": (),
        }
        record |= details.get(
            (implementation, case), {"implementation": implementation, "case": case, "collectives": None}
        )
        record.update(scale=float(record["scale"]), traits=tuple(record["traits"]), notes=tuple(record["notes"]))
        if (syncs := record.get("host_syncs")) is not None:
            record["host_syncs"] = tuple(HostSync(**own(HostSync, sync)) for sync in syncs)
        runs.append(CaseRun(**own(CaseRun, record), results=tuple(found)))
    return Report(dict(content["environment"]), runs, list(content.get("problems", ())), content.get("complete", True))


def worlds(report: Report) -> list[dict[str, Any]]:
    """Which back end and device ran each number of ranks."""
    seen = {(run.ranks, r.backend, r.device) for run in report.runs for r in run.results[:1] if r.backend}
    return [dict(zip(("world_size", "backend", "device"), world, strict=True)) for world in sorted(seen)]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they go as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, HostSync):
        return vars(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
