"""Comparing results with a baseline, the TOML file of known failures, to decide which of them fail the run."""

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from conformance.core import severities
from conformance.core.declaration import DTYPES
from conformance.core.errors import UsageError, suggest
from conformance.core.settings import MAX_WORLD_SIZE, Settings
from conformance.engine.baseline import patterns
from conformance.engine.baseline.document import Baseline, Known, Ran, find_line, fold
from conformance.engine.loading.resolving import AnyImplementation
from conformance.engine.problems import BaseProblem
from conformance.engine.subject import AnySubject
from conformance.report.model import CaseRun, Result

USED_TO_RUN = "a check that used to run is unsupported"


def apply(baseline: Baseline, subject: AnySubject, run: CaseRun) -> CaseRun:
    """Return ``run`` with its statuses adjusted by the baseline: known failures xfailed, stale entries xpassed."""
    name = fold(subject.name)
    entries = [entry for entry in baseline.known if entry.implementation == name and entry.covers(run.case)]
    # A baseline from before the suite could check this kind of implementation excuses none of its first cases.
    edition = max(baseline.edition_of(name), subject.first_edition)
    results = []
    for result in run.results:
        entry = next((entry for entry in entries if entry.check == result.check), None)
        if result.edition > edition:
            results.append(_excuse(result, entry))
        else:
            results.append(_judge(result, entry, baseline.ran_of(name), baseline.path))
    notes = list(run.notes)
    # An entry with a similar name may be a typo, or belong to another run. So only add a note, and only on a failure.
    if any(result.status == "failed" for result in results):
        unrecorded = {
            entry.implementation: entry for entry in baseline.known if entry.implementation not in baseline.ran
        }
        for close in difflib.get_close_matches(name, unrecorded.keys() - {name}, cutoff=0.75):
            line = find_line(baseline.text, r"\s*implementation", unrecorded[close].line)
            notes.append(f"{baseline.path}, line {line}, names {close!r}; did you mean {run.implementation!r}?")
    return replace(run, results=tuple(results), notes=tuple(notes))


def problems(baseline: Baseline | None, subject: AnySubject, settings: Settings) -> list[BaseProblem]:
    """Return the test cases to run: those that the implementation declares, and those that the baseline says once ran.

    A case that is no longer declared gets the status "unsupported", which ``apply`` turns into a failure.
    """
    planned = subject.problems(settings)
    if baseline is None or fold(subject.name) not in baseline.ran:
        return planned
    ids, ran = {problem.id for problem in planned}, baseline.ran_of(subject.name)
    possible = subject.problems_of_any_declaration(settings)
    return planned + [problem for problem in possible if problem.id not in ids and ran.spans(str(problem.id))]


def lost_checks(baseline: Baseline, subject: AnySubject) -> list[str]:
    """Return a message for each check that the baseline records, and that none of the implementation's cases has."""
    ran = baseline.ran_of(subject.name)
    lost = set(ran.checks)
    if not lost:
        return []
    for problem in subject.problems(Settings(level=ran.level, world_sizes=(2,))):
        lost -= {check.name for check in subject.checks_of(problem)}
    return [
        f"{baseline.path} says that {check} used to run on {subject.name}, whose declaration now leaves it "
        "out. If that is meant, delete it from the checks of the [ran] table"
        for check in sorted(lost)
    ]


def differs(result: Result, entry: Known) -> str | None:
    """Say how a failure is of another kind than the entry excuses, or graver. Return None if it is neither."""
    if entry.kinds is not None and not set(result.kinds) <= set(entry.kinds):
        return f"only of the kind {' or '.join(entry.kinds)}, and this one is {' and '.join(result.kinds)}"
    if entry.severity is not None and severities.order(result.severity) < severities.order(entry.severity):
        return f"only of severity {entry.severity}, and this one is {result.severity}"
    return None


def exceeds(result: Result, entry: Known) -> bool:
    """Return whether a failure exceeds the entry's ceiling: the largest error / tolerance that the entry excuses.

    A failure with no numeric error, such as a crash, exceeds every finite ceiling except 0. A ceiling of 0 excuses only
    such failures.
    """
    if entry.ceiling == 0:
        return result.share is not None
    return entry.ceiling is not None and (math.inf if result.share is None else result.share) > entry.ceiling


def _excuse(result: Result, entry: Known | None) -> Result:
    """Return ``result`` adjusted so that it cannot fail the run, since its case or check is newer than the baseline."""
    if result.status != "failed":
        return replace(result, newer=True)
    if entry and not exceeds(result, entry) and not differs(result, entry):
        return _known(result, entry)
    return replace(result, status="xfailed", newer=True)


def _known(result: Result, entry: Known) -> Result:
    return replace(result, status="xfailed", message=f"{result.message}\nknown: {entry.reason}")


def _judge(result: Result, entry: Known | None, ran: Ran, path: str) -> Result:
    """Return ``result`` with its status and message adjusted by ``entry``, the baseline's known failure for it, if any.

    A failure within the entry's limits is excused, a worse one still fails, and a pass becomes "xpassed".
    """
    if entry and result.status == "failed":
        if exceeds(result, entry):
            limit: str | None = f"only up to {entry.ceiling:g} x the tolerance"
            limit = limit if entry.ceiling else "only one with no wrong value (ceiling = 0)"
            cause = f"past the ceiling at line {entry.line}"
        else:
            limit, cause = differs(result, entry), f"not the failure that line {entry.line} knows"
        if limit is None:
            return _known(result, entry)
        message = f"{result.message}\n{path}, line {entry.line}, knows of a failure here, but {limit}"
        return replace(result, message=message, cause=cause)
    if entry and result.status == "passed":
        message = f"it passes, but {path}, line {entry.line}, expects it to fail: {entry.reason}"
        cause = f"the entry at line {entry.line} is stale"
        return replace(result, status="xpassed", message=f"{message}\n--update-baseline records this", cause=cause)
    if result.status == "unsupported" and result.check in ran.checks and ran.has(result.case):
        message = f"{path} says that this used to run, and it is now unsupported: {result.message}"
        result = replace(result, status="failed", message=message, cause=USED_TO_RUN)
        return replace(result, severity="refuses", kinds=("other",))
    return result


def check_fit(baseline: Baseline, subjects: Sequence[AnySubject], updating: bool) -> None:
    """Raise ``UsageError`` if the baseline cannot be applied to these implementations.

    That is so if two names differ only in case or spacing, if the file records only other implementations (unless
    ``updating``), or if a pattern can match no case.
    """
    names: dict[str, str] = {}
    for subject in subjects:
        other = names.setdefault(fold(subject.name), subject.name)
        if other != subject.name:
            raise UsageError(f"a baseline cannot tell {other!r} from {subject.name!r}: give one of them another name")
    if baseline.names and baseline.names.isdisjoint(names) and not updating:
        name = subjects[0].name
        hint = suggest(name, baseline.names)
        raise UsageError(
            f"{baseline.path} records nothing of {name!r}{hint if hint.endswith('?') else hint + '.'} "
            "If it was renamed, rename it there too; if it is new, --update-baseline adds it"
        )
    for subject in subjects:
        _check_patterns(baseline, subject)


def gone(baseline: Baseline, implementations: Sequence[AnyImplementation]) -> tuple[list[str], list[str]]:
    """Find the implementations that the baseline records but this run lacks, if it was given whole files or modules.

    Returns two lists of messages: errors, for adapters that have vanished from one of those files, and notes, for
    adapters whose file the baseline does not record.
    """
    sources = {fold(one.source) for one in implementations if one.source and one.was_named_whole}
    present, problems, left_out = {fold(one.name) for one in implementations}, [], []
    for name, ran in baseline.ran.items():
        if name not in present and ran.source in sources:
            problems.append(
                f"{baseline.path} records {name!r}, which is gone from {ran.source}. If it was removed on purpose, "
                "delete its [ran] table and its entries"
            )
        elif name not in present and sources and ran.source is None:
            left_out.append(f"{name}, which {baseline.path} records and this run does not have")
    return problems, left_out


def _check_patterns(baseline: Baseline, subject: AnySubject) -> None:
    """Refuse a pattern in the baseline that no case of this implementation could match, at any level or world size."""
    entries = [entry for entry in baseline.known if entry.implementation == fold(subject.name)]
    written = [(entry, pattern) for entry in entries for pattern in entry.cases + entry.exceptions]
    if not written:
        return
    named = {int(size) for _, pattern in written for size in re.findall(r"(?:w|of)(\d+)", pattern)}
    worlds = tuple({1, 2, 3, 4, 8} | {size for size in named if 0 < size <= MAX_WORLD_SIZE})
    # Any family can run in any dtype, if the implementation takes only that dtype, so accept all such ids.
    possible = subject.problems(Settings(level="full", world_sizes=worlds))
    every = {replace(problem.id, dtype=dtype) for problem in possible for dtype in DTYPES}
    ids = list(map(str, every))
    for entry, pattern in written:
        if "file" in pattern or any(patterns.matches([pattern], case) for case in ids):
            continue
        parts = {part for case in every for part in case.parts}
        typo = next((word for word in re.findall(r"\w+", pattern) if not any(word in part for part in parts)), None)
        hint = suggest(typo, parts) if typo else f"; ids look like {min(ids)}, and * matches any part"
        line = find_line(baseline.text, f".*{re.escape(pattern)}", entry.line)
        raise UsageError(f"{baseline.path}, line {line}: {pattern!r} matches no case of {subject.name}{hint}")
