"""The report formats that are rendered from ``templates``. Text that comes from the loss under test is escaped."""

import functools
import re
from typing import Any

import jinja2
from markupsafe import Markup

from conformance.core.wording import printable
from conformance.report import figures, layers, splits, summary
from conformance.report.model import CORE_CHECKS, Results


def html(report: Results) -> str:
    """Render the report as one self-contained HTML page, with no scripts and nothing to fetch."""
    drawn = {"figures": figures, "splits": splits, "layers": layers}
    return render("page.html", **_context(report), **drawn, last_core=CORE_CHECKS[-1])


def markdown(report: Results) -> str:
    return render("summary.md", **_context(report), shown=summary.CAUSES_SHOWN)


def render(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(context)


def _context(report: Results) -> dict[str, Any]:
    parts = summary.summarise(report)
    return {"report": report, "verdict": summary.verdict(report), "setting": summary.setting(report), "parts": parts}


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(inline=_inline, fenced=_fenced, literal=repr)
    return environment


def _inline(text: str) -> str:
    """Put ``text`` on one line, and escape whatever Markdown or HTML would interpret."""
    escaped = re.sub(r"[\\`*\[\]|#~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _fenced(text: str) -> str:
    """Wrap ``text`` in a Markdown code fence that is longer than any run of backticks in it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
