"""``--update-baseline``: rewrites the TOML file of known failures to match a run, and keeps its comments and reasons.

An entry's ceiling is the largest error / tolerance that it excuses. An edition is a version of the suite's cases.
"""

import bisect
import math
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import tomlkit

from conformance.core import severities
from conformance.core.ids import CaseId, Grouping
from conformance.core.settings import EDITION, LEVELS, Settings
from conformance.engine.baseline import gate, patterns
from conformance.engine.baseline.document import FORMAT, RAN_LISTS, Baseline, Known, Ran, fold
from conformance.engine.subject import AnySubject
from conformance.report import files
from conformance.report.model import JUDGED, KINDS, Result, Results

HEADER = f"""\
# Failures that we know of, and what has run. `conformance check --update-baseline` keeps it true,
# and keeps your comments and reasons.
format = {FORMAT}
edition = {EDITION}

"""
_GONE = "entry-to-remove"
HEADROOM = 3  # a ceiling is this many times the largest error seen, to allow for other seeds and machines
# Upper ends of ranges of error / tolerance. Failures share an entry, and so a ceiling, only within one range.
_MAGNITUDES = (30, 3000, sys.float_info.max)


def update(baseline: Baseline, subjects: Sequence[AnySubject], report: Results, settings: Settings) -> None:
    """Rewrite the baseline file to match ``report``, which must hold results with no baseline applied."""
    document = tomlkit.parse(baseline.text or HEADER)
    editions = {name: baseline.edition_of(name) for name in baseline.names}
    for subject in subjects:
        results = [result for result in report.results if result.implementation == subject.name]
        updater = _Updater(baseline, document, subject, results, settings)
        updater.run()
        editions[fold(subject.name)] = EDITION if updater.saw_everything else baseline.edition_of(subject.name)
    _record_editions(baseline, document, editions)
    # Removing a table through tomlkit would take the next entry's comments with it.
    text = re.sub(
        rf"(?im)^[ \t]*\[\[\s*known\s*\]\].*\n((?:[ \t]*(?:#.*)?\n)*)[ \t]*{_GONE} = true\n",
        r"\1",
        tomlkit.dumps(document),
    )
    if text != baseline.text:
        files.write(baseline.path, text.replace("\n", baseline.newline))


def changes(old: Baseline, new: Baseline) -> list[str]:
    """Describe an update for its reviewer: a line for a new edition, and each entry added, changed or removed."""
    before, after = _by_identity(old), _by_identity(new)
    lines = [f"edition {old.edition or 'none'} -> {new.edition}"] if old.text and old.edition != new.edition else []
    for key, entry in after.items():
        where = f"line {entry.line}, {entry.check} of {entry.implementation}"
        if key not in before:
            lines.append(f"{where}: new, {entry.reason}")
        elif (was := before[key]).ceiling != entry.ceiling:
            lines.append(f"{where}: ceiling {'none' if was.ceiling is None else was.ceiling} -> {entry.ceiling}")
        elif (was.kinds, was.severity) != (entry.kinds, entry.severity):
            lines.append(f"{where}: now excuses {', '.join(entry.kinds or ['any kind'])}, up to {entry.severity}")
        elif (was.cases, was.exceptions) != (entry.cases, entry.exceptions):
            lines.append(f"{where}: fewer cases")
    return lines + [f"removed, {check} of {name}: {reason}" for name, check, reason, _ in before.keys() - after.keys()]


def _by_identity(baseline: Baseline) -> dict[tuple[str, str, str, int], Known]:
    """Key each entry by its implementation, check and reason, and by how many earlier entries share those three."""
    entries: dict[tuple[str, str, str, int], Known] = {}
    for entry in baseline.known:
        shared = entry.implementation, entry.check, entry.reason
        entries[*shared, sum(key[:3] == shared for key in entries)] = entry
    return entries


def _record_editions(baseline: Baseline, document: Any, editions: dict[str, int]) -> None:
    """Set the file's edition to the newest in ``editions``, and record older ones in their ``[ran]`` tables."""
    newest = max(editions.values(), default=EDITION)
    if newest != (baseline.edition or 1):
        document[_key(document, "edition")] = newest
    for name, edition in editions.items():
        if (None if edition == newest else edition) != baseline.ran_of(name).edition:
            table = _get(_get(document, "ran", tomlkit.table(is_super_table=True)), name, tomlkit.table())
            table.pop(_key(table, "edition"), None)
            table.update({} if edition == newest else {"edition": edition})


class _Updater:
    """An update of one implementation's entries in the TOML document."""

    def __init__(
        self, baseline: Baseline, document: Any, subject: AnySubject, results: list[Result], settings: Settings
    ) -> None:
        self._baseline, self._document, self._results = baseline, document, results
        self._name, self._ran = subject.name, baseline.ran.get(fold(subject.name))
        self._source = subject.implementation.source
        self._level = max(settings.level, self._ran.level if self._ran else "quick", key=LEVELS.index)

        # Find the cases that the file may cover but this run left out or skipped. What it says of them must be kept.
        before = {1, 2, 3, 4}
        if self._ran:
            before = {grouping.world for grouping in map(Grouping.read, self._ran.ranks) if grouping}
        worlds = tuple(before | set(settings.worlds))
        whole = replace(settings, level=self._level, world_sizes=worlds, select=None)
        everything = {str(problem.id) for problem in gate.problems(baseline, subject, whole)}
        self._outside = everything - {r.case for r in results if r.status != "skipped"}
        same_worlds = self._ran is None or before <= set(settings.worlds)
        self.saw_everything = same_worlds and settings.level == self._level and not settings.select
        self._any_ranks = set(worlds) >= {1, 2, 3, 4}

    def run(self) -> None:
        """Adjust or remove the existing entries, add entries for new failures, and record what ran."""
        explained = set()
        for index, entry in enumerate(self._baseline.known):
            if entry.implementation != fold(self._name):
                continue
            covered = [r for r in self._results if r.check == entry.check and entry.covers(r.case)]
            explained |= {(result.check, result.case) for result in covered}
            table, failures = _get(self._document, "known")[index], [r for r in covered if r.status == "failed"]
            self._move_ceiling(table, entry, failures)
            self._widen(table, entry, failures)
            if any(result.status == "passed" for result in covered):
                still = {failure.case for failure in failures} | set(filter(entry.covers, self._outside))
                self._narrow(table, entry.check, still)

        fresh: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
        for result in self._results:
            if result.status == "failed" and (result.check, result.case) not in explained:
                size = bisect.bisect_left(_MAGNITUDES, result.share or 0)
                fresh[result.check, result.cause, result.kinds, result.severity, size].append(result)
        for (check, *_), failures in fresh.items():
            table = tomlkit.table().add("implementation", self._name).add("check", check)
            self._set_cases(table, check, {failure.case for failure in failures})
            ceiling = _ceiling(failures)
            if ceiling is not None:
                table["ceiling"] = ceiling
            table["kinds"], table["severity"] = _kinds(failures), failures[0].severity
            table["reason"] = "".join(filter(str.isprintable, failures[0].message.splitlines()[0]))
            entries = _get(self._document, "known", tomlkit.aot())
            entries.append(table)
        self._record_what_ran()

    def _move_ceiling(self, table: Any, entry: Known, failures: list[Result]) -> None:
        """Raise the entry's ceiling if a failure exceeds it. Add or lower one only after a run of all cases."""
        ceiling, present = _ceiling(failures), math.inf if entry.ceiling is None else entry.ceiling
        if any(gate.exceeds(failure, entry) for failure in failures):
            table[_key(table, "ceiling")] = ceiling or math.inf
        elif ceiling is not None and self.saw_everything and ceiling * HEADROOM < present:
            table[_key(table, "ceiling")] = ceiling

    def _widen(self, table: Any, entry: Known, failures: list[Result]) -> None:
        """Extend the entry's ``kinds`` and ``severity``, if it has them, so that it excuses all of ``failures``."""
        others = [failure for failure in failures if gate.differs(failure, entry)]
        if others and entry.kinds is not None:
            table[_key(table, "kinds")] = _kinds(others, entry.kinds)
        if others and entry.severity is not None:
            table[_key(table, "severity")] = min(entry.severity, *(r.severity for r in others), key=severities.order)

    def _narrow(self, table: Any, check: str, cases: set[str]) -> None:
        """Restrict an entry to ``cases``, or mark it for removal if there are none."""
        if cases:
            self._set_cases(table, check, cases)
            return
        for key in list(table):
            del table[key]
        table[_GONE] = True

    def _set_cases(self, table: Any, check: str, cases: set[str]) -> None:
        # The patterns also avoid other entries' failures, which would otherwise be held to this entry's ceiling.
        judged = {r.case for r in self._results if r.check == check and r.status in ("passed", "failed")}
        included, excepted = patterns.describe(cases, (judged | self._outside) - cases, self._any_ranks)
        table[_key(table, "cases")] = included[0] if len(included) == 1 else _array(included)
        if excepted:
            table[_key(table, "except")] = _array(excepted)
        else:
            table.pop(_key(table, "except"), None)

    def _record_what_ran(self) -> None:
        old = self._ran or Ran()
        judged = [result for result in self._results if result.status in JUDGED]
        ids = [CaseId.parse(result.case) for result in judged]
        ranks, dtypes, families = [str(i.grouping) for i in ids], [i.dtype for i in ids], [i.family for i in ids]
        seen = {"checks": [r.check for r in judged], "ranks": ranks, "dtypes": dtypes, "families": families}
        merged: dict[str, Any] = {key: tuple(dict.fromkeys((*getattr(old, key), *seen[key]))) for key in seen}
        new = Ran(self._level, **merged)
        unsupported = {result.case for result in self._results if result.status == "unsupported"}
        unsupported |= {case for case in self._outside if not old.has(case)}  # no run of these is on record
        supported = ({result.case for result in self._results} | self._outside) - unsupported
        new = replace(new, unsupported=tuple(patterns.cover(list(filter(new.spans, unsupported)), supported, True)))

        tables = _get(self._document, "ran", tomlkit.table(is_super_table=True))
        table = _get(tables, self._name, tomlkit.table())
        if self._source and old.source != fold(self._source):
            table[_key(table, "source")] = self._source
        for key in ("level", *RAN_LISTS):
            if self._ran is None or getattr(new, key) != getattr(old, key):
                table[_key(table, key)] = new.level if key == "level" else _array(getattr(new, key))


def _kinds(failures: list[Result], known: tuple[str, ...] = ()) -> list[str]:
    return [kind for kind in KINDS if kind in known or any(kind in failure.kinds for failure in failures)]


def _ceiling(failures: list[Result]) -> float | None:
    """Return a ceiling for these failures: ``HEADROOM`` times the largest error, as a multiple of the tolerance.

    Returns 0 if none has a numeric error, and None if only some have one or there are no failures.
    """
    shares = [failure.share for failure in failures if failure.share is not None]
    if failures and not shares:
        return 0
    return float(f"{HEADROOM * max(shares):.2g}") if shares and len(shares) == len(failures) else None


def _key(table: Any, name: str) -> str:
    """Return the key ``name`` as the file spells it, or ``name`` itself if the table lacks it."""
    return next((key for key in table if fold(key) == fold(name)), name)


def _get(table: Any, name: str, default: Any = None) -> Any:
    """Return the table's value for ``name`` in any spelling, after inserting ``default`` if it is missing."""
    if _key(table, name) not in table:
        table[name] = default
    return table[_key(table, name)]


def _array(items: Iterable[str]) -> Any:
    """Build a TOML array with several items to a line, which keeps a hundred family names to a few lines."""
    lines = textwrap.wrap(", ".join(f'"{item}"' for item in items), 100, break_long_words=False, break_on_hyphens=False)
    return tomlkit.array(f"[{''.join(lines)}]" if len(lines) < 2 else "[\n    " + "\n    ".join(lines) + ",\n]")
