"""Writing an output, such as a report or a script, without replacing a file that the suite did not write.

An output may replace an empty file, or an earlier output of its kind. Where the format has comments, the output ends
with a checksum, and is not replaced once it has been edited. An output with no checksum is recognised by how it starts.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from conformance.core.errors import UsageError
from conformance.report import files

_MOST_READ = 2**26
_SEAL = "conformance wrote this {kind}, and replaces it only while it is unedited: {checksum}"
_SEALED = re.compile(r"(?m)^(?:#|<!--) conformance wrote this .*\n?")
_MARKUP = "<!-- {} -->\n"
_PYTHON = "# {}\n"


@dataclass(frozen=True)
class Kind:
    """A kind of output, such as a report, and how to recognise an earlier one."""

    name: str
    form: str | None = None  # a pattern for the start of such a file that has no checksum
    comment: str | None = None  # how to write the checksum's line, if the output gets one


_REPORT_FORMS = (
    r'\{\n"schema": 1,\n"ok": (true|false),\n"complete": ',
    r'<\?xml version="1.0" encoding="utf-8"\?>\n<testsuites name="conformance" tests=',
    r"## (CONFORMS|DOES NOT CONFORM|NOT FULLY CHECKED)[^\n]*: (\d|no results)[^\n]*\n\n[^\n]*\n"
    r"(?:\n|(?:\*\*|### |\| |- )[^\n]*\n|`{3,}text\n(?s:.*?)\n`{3,}\n)*+\Z",  # and no paragraph of the user's
    r"<!doctype html>\n(<[^\n]*>\n){5}<title>Conformance report</title>\n",
)
_BENCHMARK_FORMS = (
    r'\{\n "schema": 1,\n "environment": \{\n  "conformance": ',
    r'<svg xmlns="[^"]*" width="\d+" height="\d+" font-family="sans-serif" font-size="12">\n<rect [^\n]*fill="#fff"/>\n'
    r"(<text [^\n]*: forward and backward</text>\n|</svg>\n\Z)",
)

JSON_REPORT = Kind("report", "|".join(_REPORT_FORMS))
MARKUP_REPORT = Kind("report", JSON_REPORT.form, _MARKUP)
JSON_BENCHMARK = Kind("benchmark", "|".join(_BENCHMARK_FORMS))
PLOT = Kind("benchmark", JSON_BENCHMARK.form, _MARKUP)
TILES = Kind("table of tiles", r'\{\n  "tuned_on": "[^\n]*",\n  "tiles": \{\n')
SCRIPT = Kind("script", comment=_PYTHON)
TEST = Kind("test", comment=_PYTHON)
ADAPTER = Kind("adapter")  # made to be edited, so it is the user's from the start


def check(path: str | os.PathLike[str], kind: Kind) -> None:
    """Raise ``UsageError`` unless an output of this ``kind`` can be written to ``path``. Call it before a run."""
    files.check_writable(path)
    if not may_replace(path, kind):
        raise UsageError(
            f"{path} was left alone, as it is not an unedited {kind.name} that conformance may replace: "
            "name another file, or delete this one"
        )


def write(path: str | os.PathLike[str], text: str, kind: Kind) -> None:
    """Write ``text``, with a checksum if ``kind`` has one. Calls ``check`` again, as a file may have appeared since."""
    check(path, kind)
    files.write(path, text + _seal(text, kind.name, kind.comment) if kind.comment else text)


def may_replace(path: str | os.PathLike[str], kind: Kind) -> bool:
    """Return whether writing to ``path`` would lose nothing but an earlier output of this ``kind``."""
    if not files.is_regular(path):
        return True
    try:
        with Path(path).open("rb") as file:
            text = file.read(_MOST_READ).decode(errors="replace")
    except OSError:
        return False
    seals = list(_SEALED.finditer(text))
    if seals:
        start = seals[-1].start()
        return any(text[start:] == _seal(text[:start], kind.name, comment) for comment in (_MARKUP, _PYTHON))
    return not text or bool(kind.form and re.match(kind.form, text))


def check_distinct(*paths: str | None) -> None:
    """Raise ``UsageError`` if two of a command's files are the same file."""
    real = [os.path.realpath(path) for path in paths if path]
    for path in real:
        if real.count(path) > 1:
            raise UsageError(f"{path} is named twice, and one use would overwrite the other")


def _seal(text: str, kind: str, comment: str) -> str:
    checksum = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return comment.format(_SEAL.format(kind=kind, checksum=checksum))
