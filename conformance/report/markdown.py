"""A Markdown summary, for a CI page."""

import re

from conformance.report import summary
from conformance.report.model import Report


def dumps(report: Report) -> str:
    lines = [f"## {summary.verdict(report)}", "", _text(summary.setting(report)), ""]
    lines += [f"**{_text(problem)}**\n" for problem in report.problems]
    for part in summary.summarise(report):
        header = ["check", *(f"world size {size} ({where})" for size, where in part.columns.items())]
        lines += [f"### {_text(part.name)}", "", _row(header), _row(["---"] * len(header))]
        for check, cells in part.cells.items():
            texts = (summary.cell(cells[size]) for size in part.columns)
            lines.append(
                _row(
                    [
                        f"`{check}`",
                        *(f"**{text}**" if status in ("failed", "xpassed") else text for text, status in texts),
                    ]
                )
            )
        lines += ["", *(f"- {_text(fact)}" for fact in part.facts), ""]
        for cause in part.causes[: summary.CAUSES_SHOWN]:
            block = summary.printable(summary.block(cause.example, cause.replay, cause.scope))
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", block)), default=0))
            lines += [f"{fence}text", block, fence, ""]
    return "\n".join(lines)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """On one line, with nothing that Markdown or HTML would act on."""
    plain = " ".join(summary.printable(text).split())
    escaped = re.sub(r"[\\`*\[\]|#~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
