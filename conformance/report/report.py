"""The report that users get: a run's results and its output formats, whose libraries are imported on use."""

import os
from typing import Any

from conformance.core.errors import UsageError, suggest
from conformance.report import json_format, outputs
from conformance.report.model import Results

FORMS = ("json", "junit", "markdown", "html")


class Report(Results):
    """What a run found. ``str(report)`` is the text that the command prints."""

    def __str__(self) -> str:
        from conformance.report import terminal

        return terminal.as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON report."""
        return json_format.to_dict(self)

    def write(self, path: str | os.PathLike[str], form: str = "json") -> None:
        """Write the report as "json", "junit", "markdown" or "html". It replaces no file but an earlier report."""
        from conformance.report import junit, markup

        if form not in FORMS:
            raise UsageError(f"unknown form {form!r}{suggest(form, FORMS)}")
        forms = {"json": json_format.dumps, "junit": junit.dumps, "markdown": markup.markdown, "html": markup.html}
        outputs.write(path, forms[form](self), outputs.JSON_REPORT if form == "json" else outputs.MARKUP_REPORT)


def load(path: str | os.PathLike[str]) -> Report:
    """Read a JSON report written by this release or an earlier one."""
    return Report(**vars(json_format.load(path)))
