"""The JSON report. ``docs/reference/reports.md`` describes it; keys may be added, but never changed or removed."""

import json
import math
import os
from collections import defaultdict
from dataclasses import fields
from typing import Any

from conformance.core.errors import UsageError
from conformance.report import files
from conformance.report.model import CaseRun, HostSync, Result, Results, StepErrors

SCHEMA = 1
MAX_BYTES = 2**30
# Keys that the first release lacked. Each is written only if it differs from the default given here.
_LATER = {"edition": 1, "newer": False, "host_syncs": None, "features": (), "undeclared": (), "step": None}
_LATER |= {"severity": None, "kinds": (), "tolerated": False, "module": None, "layers": None}
_LATER_IN_A_STEP = ("steps", "scope")


def to_dict(report: Results) -> dict[str, Any]:
    return _finite(
        {
            "schema": SCHEMA,
            "ok": report.ok,
            "complete": report.complete,
            "problems": report.problems,
            **({"left_out": report.left_out} if report.left_out else {}),
            **({"readings": report.readings} if report.readings else {}),
            "notes": report.notes,
            "environment": report.environment | {"worlds": worlds(report)},
            "results": [_record(result) for result in report.results],
            "cases": [_record(run) for run in report.runs],
        }
    )


def dumps(report: Results) -> str:
    """Return the report as JSON, with one line for each result and case, so that two reports can be diffed."""
    lines = []
    for key, value in to_dict(report).items():
        rows = ",\n".join(map(json.dumps, value)) if key in ("results", "cases") else None
        lines.append(f'"{key}": ' + (json.dumps(value) if rows is None else f"[\n{rows}\n]"))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load(path: str | os.PathLike[str]) -> Results:
    """Read a JSON report written by this release or an earlier one."""
    try:
        content = json.loads(files.read(path, "report", MAX_BYTES))
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"{path} is not a report: it is nested too deeply") from None
    except OSError as error:
        raise UsageError(f"cannot read the report {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON, or is cut short: {error}") from None
    if not isinstance(content, dict) or content.get("schema") != SCHEMA:
        raise UsageError(f"{path} is not a report of schema {SCHEMA}, which is what this release reads")
    try:
        return _report(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is a report with missing or malformed fields: {error!r}") from None


def _record(entry: Result | CaseRun) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(entry).items()
        if key not in ("results", "diagnosis") and value != _LATER.get(key, ...)
    }


def _report(content: dict[str, Any]) -> Results:
    def own(kind: Any, record: dict[str, Any]) -> dict[str, Any]:
        return {each.name: record[each.name] for each in fields(kind) if each.name in record}

    results = defaultdict(list)
    for record in content["results"]:
        record["share"] = None if record.get("share") is None else float(record["share"])
        record["kinds"] = tuple(record.get("kinds", ()))
        results[record["implementation"], record["case"]].append(Result(**own(Result, record)))
    details = {(record["implementation"], record["case"]): record for record in content.get("cases", ())}
    runs = []
    for (implementation, case), found in results.items():
        record = {"implementation": implementation, "case": case, "ranks": found[0].world_size}
        record |= details.get((implementation, case), {})
        record["scale"] = float(record.get("scale", 1))
        record |= {key: tuple(record.get(key, ())) for key in ("traits", "notes", "features", "undeclared")}
        if (syncs := record.get("host_syncs")) is not None:
            record["host_syncs"] = tuple(HostSync(**own(HostSync, sync)) for sync in syncs)
        if step := record.get("step"):
            errors = {name: float(ratio) for name, ratio in step["parameters"].items()}
            record["step"] = StepErrors(**own(StepErrors, step | {"parameters": errors}))
        if layers := record.get("layers"):
            record["layers"] = {check: {name: float(x) for name, x in row.items()} for check, row in layers.items()}
        runs.append(CaseRun(**own(CaseRun, record), results=tuple(found)))
    lists = {key: list(content.get(key, ())) for key in ("problems", "left_out", "readings")}
    return Results(dict(content["environment"]), runs, complete=content.get("complete", True), **lists)


def worlds(report: Results) -> list[dict[str, Any]]:
    """List the back end and device that ran each number of ranks."""
    seen = {(run.ranks, r.backend, r.device) for run in report.runs for r in run.results[:1] if r.backend}
    return [dict(zip(("world_size", "backend", "device"), world, strict=True)) for world in sorted(seen)]


def _finite(value: Any) -> Any:
    """Convert ``value`` for JSON, which has no NaN or infinity: they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, HostSync | StepErrors):
        return _finite({key: item for key, item in vars(value).items() if item or key not in _LATER_IN_A_STEP})
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
