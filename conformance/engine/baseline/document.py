"""Parsing of baselines: TOML files that list known failures, and which test cases have run.

Letter case, spacing, a BOM and CRLF are tolerated, and errors name their line. An edition is a version of the suite's
set of cases and checks. Those that are newer than a baseline's edition cannot fail a run.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomlkit

from conformance.core.errors import UsageError, suggest
from conformance.core.ids import CaseId
from conformance.core.settings import EDITION, LEVELS
from conformance.core.severities import SEVERITIES
from conformance.engine.baseline import patterns
from conformance.report import files
from conformance.report.model import KINDS

FORMAT = 1
MAX_BYTES = 2**24
RAN_LISTS = ("checks", "ranks", "dtypes", "families", "unsupported")
_KNOWN_HEADING = re.compile(r"\s*\[\[\s*known\s*\]\]", re.IGNORECASE)
_RAN_HEADING = re.compile(r"""\s*\[\s*ran\s*\.\s*["']?(.*?)["']?\s*\]""", re.IGNORECASE)


@dataclass(frozen=True)
class Known:
    """One ``[[known]]`` entry: a check that is expected to fail on the cases that its patterns match."""

    implementation: str
    check: str
    cases: tuple[str, ...]
    exceptions: tuple[str, ...]
    reason: str
    line: int
    ceiling: float | None = None  # the largest error that is excused, as a multiple of the tolerance
    kinds: tuple[str, ...] | None = None  # the kinds of failure that are excused; None for any
    severity: str | None = None  # the gravest that is excused; None for any

    def covers(self, case_id: str) -> bool:
        return patterns.matches(self.cases, case_id) and not patterns.matches(self.exceptions, case_id)


@dataclass(frozen=True)
class Ran:
    """One ``[ran]`` table: every combination of these lists has run, except the cases matching ``unsupported``."""

    level: str = "quick"
    checks: tuple[str, ...] = ()
    ranks: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    families: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    edition: int | None = None  # set only if it differs from the file's edition
    source: str | None = None  # the name of the file or module that held the adapter

    def spans(self, case_id: str) -> bool:
        """Return whether the case's ranks, dtype and family are all listed."""
        _, ranks, dtype, family = CaseId.parse(case_id).parts
        return ranks in self.ranks and dtype in self.dtypes and family in self.families

    def has(self, case_id: str) -> bool:
        """Return whether the case is recorded as having run."""
        return self.spans(case_id) and not patterns.matches(self.unsupported, case_id)


@dataclass(frozen=True)
class Baseline:
    """A parsed baseline file, with its text, so that an update can keep the comments."""

    path: str
    checks: tuple[str, ...]  # the names that an entry's `check` may have
    text: str = ""  # with \n for line ends
    newline: str = "\n"
    known: tuple[Known, ...] = ()
    ran: Mapping[str, Ran] = field(default_factory=dict)  # keyed by fold(implementation name)
    edition: int | None = None  # None if the file states none

    @property
    def names(self) -> set[str]:
        return {entry.implementation for entry in self.known} | set(self.ran)

    def ran_of(self, name: str) -> Ran:
        """Return the file's ``[ran]`` table of the implementation ``name``, which is empty if it has none."""
        return self.ran.get(fold(name), Ran())

    def edition_of(self, name: str) -> int:
        """Return the newest edition whose cases and checks can fail a run of the implementation ``name``.

        If the file states none, that is 1 if it records cases that ran, as the first release did, and else the latest.
        """
        ran = self.ran_of(name)
        return ran.edition or self.edition or (1 if ran.families else EDITION)


def fold(word: str) -> str:
    """Normalise a name or key for comparison: lower case, with single spaces."""
    return " ".join(word.split()).lower()


def read(path: str, checks: Collection[str], may_be_missing: bool = False) -> Baseline:
    """Read and validate a baseline. ``checks`` are the valid check names.

    With ``may_be_missing``, a missing or blank file gives an empty baseline. Other faults raise ``UsageError``.
    """
    try:
        text = files.read(path, "baseline", MAX_BYTES).decode("utf-8-sig")
    except FileNotFoundError:
        if not may_be_missing:
            raise UsageError(f"the baseline {path} does not exist; --update-baseline makes it") from None
        text = ""
    except OSError as error:
        raise UsageError(f"cannot read the baseline {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8; save the file with that encoding") from None
    if "\0" in text:  # as in UTF-16 with no byte-order mark
        raise UsageError(f"{path}, line 1: this is not UTF-8; save the file with that encoding")
    if may_be_missing and not text.strip():
        return Baseline(path, tuple(checks), edition=EDITION)
    newline = "\r\n" if "\r\n" in text else "\n"
    plain = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    return _Reader(path, plain, tuple(checks)).baseline(newline)


class _Reader:
    def __init__(self, path: str, text: str, checks: tuple[str, ...]) -> None:
        self._path, self._text, self._checks = path, text, checks
        headings = ((_RAN_HEADING.match(line), number) for number, line in enumerate(text.split("\n"), 1))
        self._ran_lines = {fold(found[1]): number for found, number in reversed(list(headings)) if found}

    def baseline(self, newline: str) -> Baseline:
        content = self._parse()
        top = self._keys(content, ("format", "edition", "known", "ran"), ("format",), 1)
        if str(top["format"]).strip() != str(FORMAT):
            words = f"format {top['format']!r} is not one that this release reads; it reads {FORMAT}"
            raise self._error(self._line("format"), words)
        entries, ran = top.get("known", []), top.get("ran", {})
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self._error(self._line("known"), "each known failure starts with [[known]], in double brackets")
        if not isinstance(ran, dict) or not all(isinstance(table, dict) for table in ran.values()):
            raise self._error(self._line("ran"), "what ran is recorded in tables named [ran.IMPLEMENTATION]")
        starts = [number for number, line in enumerate(self._text.split("\n"), 1) if _KNOWN_HEADING.match(line)]
        starts += [self._line("known")] * len(entries)  # for entries written inline
        known = tuple(self._known(entry, start) for entry, start in zip(entries, starts, strict=False))
        records: dict[str, Ran] = {}
        for name, table in ran.items():
            if fold(name) in records:
                line = self._line(f"ran.*(?-i:{re.escape(name)})")
                raise self._error(line, f"{name!r} is there in two spellings; keep one")
            records[fold(name)] = self._ran(name, table)
        edition = self._edition(top, 1)
        return Baseline(self._path, self._checks, self._text, newline, known=known, ran=records, edition=edition)

    def _edition(self, table: dict[str, Any], start: int) -> int | None:
        if "edition" not in table:
            return None
        given = str(table["edition"]).strip()
        if not given.isdecimal() or not 1 <= int(given) <= EDITION:
            words = f"edition {table['edition']!r} is not one that this release has; it has 1 to {EDITION}"
            raise self._error(self._line("edition", start), words)
        return int(given)

    def _parse(self) -> dict[str, Any]:
        try:
            return tomlkit.parse(self._text).unwrap()
        except RecursionError:
            raise UsageError(f"{self._path} is not a baseline: it is nested too deeply") from None
        except tomlkit.exceptions.TOMLKitError as error:
            raise self._error(getattr(error, "line", 1), f"this is not valid TOML: {error}") from None

    def _known(self, table: dict[str, Any], start: int) -> Known:
        needed = ("implementation", "check", "cases", "reason")
        entry = self._keys(table, (*needed, "except", "ceiling", "kinds", "severity"), needed, start)
        for key in ("implementation", "check", "reason"):
            if not isinstance(entry[key], str) or not entry[key].strip():
                raise self._error(self._line(key, start), f"{key} must be some text in quotes")
        cases = self._strings(entry, "cases", start)
        if not cases:
            raise self._error(
                self._line("cases", start), "cases is empty: list case ids or patterns, or delete the entry"
            )
        check = self._word(entry["check"], "check", self._checks, start)
        ceiling = entry.get("ceiling")
        if ceiling is not None and not (type(ceiling) in (int, float) and ceiling >= 0):
            raise self._error(self._line("ceiling", start), "ceiling must be a positive number or 0, with no quotes")
        exceptions = self._strings(entry, "except", start)
        kinds = tuple(self._word(kind, "kind", KINDS, start) for kind in self._strings(entry, "kinds", start))
        severity = self._word(str(entry["severity"]), "severity", SEVERITIES, start) if "severity" in entry else None
        return Known(
            fold(entry["implementation"]), check, cases=cases, exceptions=exceptions, reason=entry["reason"].strip(),
            line=start, ceiling=ceiling, kinds=kinds or None, severity=severity,
        )  # fmt: skip

    def _ran(self, name: str, table: dict[str, Any]) -> Ran:
        start = self._ran_lines.get(fold(name)) or self._line("ran")
        record = self._keys(table, ("level", "edition", "source", *RAN_LISTS), (), start)
        lists = {key: self._strings(record, key, start) for key in RAN_LISTS}
        lists["checks"] = tuple(self._word(check, "check", self._checks, start) for check in lists["checks"])
        return Ran(
            self._word(str(record.get("level", "quick")), "level", LEVELS, start),
            **lists,
            edition=self._edition(record, start),
            source=next(iter(self._strings(record, "source", start)), None),
        )

    def _keys(
        self, table: dict[str, Any], allowed: tuple[str, ...], needed: tuple[str, ...], start: int
    ) -> dict[str, Any]:
        """Return ``table`` with normalised keys. Raises for a key that is unknown, repeated or missing."""
        folded: dict[str, Any] = {}
        for key, value in table.items():
            if fold(key) not in allowed:
                raise self._error(self._line(re.escape(key), start), f"unknown key {key!r}{suggest(key, allowed)}")
            if fold(key) in folded:
                line = self._line(f"(?-i:{re.escape(key)})", start)
                raise self._error(line, f"{key!r} is there in two spellings; keep one")
            folded[fold(key)] = value
        for key in needed:
            if key not in folded:
                words = f"the file needs the line format = {FORMAT}" if key == "format" else f"this entry has no {key}"
                raise self._error(start, words)
        return folded

    def _word(self, given: str, kind: str, choices: tuple[str, ...], start: int) -> str:
        """Return ``given`` normalised to one of ``choices``, or raise with a suggestion."""
        word = re.sub(r"[-\s]+", "_", fold(given))
        if word not in choices:
            line = self._line(f".*[\"']{re.escape(given)}", start)
            raise self._error(line, f"unknown {kind} {given!r}{suggest(word, choices)}")
        return word

    def _strings(self, table: dict[str, Any], key: str, start: int) -> tuple[str, ...]:
        given = table.get(key, [])
        items = given if isinstance(given, list) else [given]
        if not all(isinstance(item, str) for item in items):
            raise self._error(self._line(key, start), f"{key} must be text in quotes, or a list of quoted texts")
        if any(patterns.alternatives(item) > patterns.MOST_ALTERNATIVES for item in items):
            words = f"a pattern's braces make more than {patterns.MOST_ALTERNATIVES:,} combinations; split it"
            raise self._error(self._line(key, start), words)
        return tuple(fold(item) for item in items)

    def _line(self, pattern: str, start: int = 1) -> int:
        return find_line(self._text, f"[\\s\\[\"']*{pattern}(?!\\w)", start)

    def _error(self, line: int, words: str) -> UsageError:
        return UsageError(f"{self._path}, line {line}: {words}")


def find_line(text: str, pattern: str, start: int) -> int:
    """Return the number of the first line from ``start`` on that begins with ``pattern``, or else ``start``.

    The TOML parser keeps no line numbers, so error messages find them in this way.
    """
    lines = enumerate(text.split("\n")[start - 1 :], start)
    return next((number for number, line in lines if re.match(pattern, line, re.IGNORECASE)), start)
