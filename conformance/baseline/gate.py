"""Judging results against a baseline."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

from conformance.baseline import patterns
from conformance.baseline.document import Baseline, Known, Ran, find_line, fold
from conformance.cases.plan import plan
from conformance.errors import UsageError, suggest
from conformance.loading import Implementation
from conformance.report.model import CaseRun, Result
from conformance.settings import MAX_WORLD_SIZE, Settings


def apply(baseline: Baseline, run: CaseRun) -> CaseRun:
    name = fold(run.implementation)
    entries = [entry for entry in baseline.known if entry.implementation == name and entry.covers(run.case)]
    ran = baseline.ran.get(name, Ran())
    results = tuple(_judge(result, entries, ran, baseline.path) for result in run.results)
    notes = list(run.notes)
    # An entry under an unknown name may be for another run, so it is only pointed out, and only on a failure.
    if any(result.status == "failed" for result in results):
        strangers = {
            entry.implementation: entry for entry in baseline.known if entry.implementation not in baseline.ran
        }
        for close in difflib.get_close_matches(name, strangers.keys() - {name}, cutoff=0.75):
            line = find_line(baseline.text, r"\s*implementation", strangers[close].line)
            notes.append(f"{baseline.path}, line {line}, names {close!r}; did you mean {run.implementation!r}?")
    return replace(run, results=results, notes=tuple(notes))


def _judge(result: Result, entries: list[Known], ran: Ran, path: str) -> Result:
    entry = next((entry for entry in entries if entry.check == result.check), None)
    if entry and result.status == "failed":
        return replace(result, status="xfailed", message=f"{result.message}\nknown: {entry.reason}")
    if entry and result.status == "passed":
        message = f"it passes, but {path}, line {entry.line}, expects it to fail: {entry.reason}"
        return replace(
            result,
            status="xpassed",
            message=f"{message}\n--update-baseline records this",
            cause=f"the entry at line {entry.line} is stale",
        )
    if result.status == "unsupported" and result.check in ran.checks and ran.has(result.case):
        message = f"{path} says that this used to run, and it is now unsupported: {result.message}"
        return replace(result, status="failed", message=message, cause="a check that used to run is unsupported")
    return result


def check_patterns(baseline: Baseline, implementations: Sequence[Implementation]) -> None:
    """Refuse a pattern that no case could ever match, at any level or world size."""
    for implementation in implementations:
        entries = [entry for entry in baseline.known if entry.implementation == fold(implementation.name)]
        written = [(entry, pattern) for entry in entries for pattern in entry.cases + entry.exceptions]
        named = {int(size) for _, pattern in written for size in re.findall(r"(?:w|of)(\d+)", pattern)}
        worlds = tuple({1, 2, 3, 4, 8} | {size for size in named if 0 < size <= MAX_WORLD_SIZE})
        ids = [case.id for case in plan(implementation.adapter, Settings("full", worlds))] if written else []
        # Every family has an id in every dtype, which an adapter that takes only that dtype runs.
        ids = list(
            {re.sub(r"-(fp|bf)\d\d-", f"-{dtype}-", case) for case in ids for dtype in ("fp16", "bf16", "fp32", "fp64")}
        )
        for entry, pattern in written:
            if "file" in pattern or any(patterns.matches([pattern], case) for case in ids):
                continue
            words = {word for case in ids for word in case.split("-")}
            typo = next((word for word in re.findall(r"\w+", pattern) if not any(word in each for each in words)), None)
            hint = suggest(typo, words) if typo else f"; ids look like {min(ids)}, and * matches any part"
            line = find_line(baseline.text, f".*{re.escape(pattern)}", entry.line)
            raise UsageError(
                f"{baseline.path}, line {line}: {pattern!r} matches no case of {implementation.name}{hint}"
            )
