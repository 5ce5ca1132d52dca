"""One self-contained HTML page: no script, and nothing to fetch."""

from html import escape

from conformance.report import figures, summary
from conformance.report.model import CORE_CHECKS, Report

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 70em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; margin-bottom: .2em } h2 { margin-top: 1.5em; border-bottom: 1px solid #d1d9e0 }
table { border-collapse: collapse } th, td { padding: .25em .7em; text-align: right; border: 1px solid #d1d9e0 }
th:first-child { text-align: left } tr.last-core > * { border-bottom: 2px solid #59636e }
small, ul, figcaption, .setting { color: #59636e; font-weight: normal; font-size: 13px }
td.passed { background: #dafbe1 } td.failed, td.xpassed { background: #ffebe9; font-weight: 600 } td.xfailed { background: #fff8c5 }
h1.exit-0 { color: #1a7f37 } h1.exit-1 { color: #cf222e } h1.exit-2, .problem { color: #9a6700 }
.side { display: flex; flex-wrap: wrap; gap: 1.5em; align-items: flex-start } figure { margin: 0; width: min-content }
.failure { border-left: 4px solid #cf222e; padding-left: 1em; margin: 1.2em 0 }
pre { flex: 1 1 30em; margin: 0; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere }
svg text { font: 11px system-ui, sans-serif; fill: #59636e }
"""


def dumps(report: Report) -> str:
    body = [
        f'<h1 class="exit-{report.exit_code}">{_text(summary.verdict(report))}</h1>',
        f'<div class="setting">{_text(summary.setting(report))}</div>',
        *(f'<p class="problem">{_text(problem)}</p>' for problem in report.problems),
    ]
    for part in summary.summarise(report):
        plot = figures.error_plot([run for run in report.runs if run.implementation == part.name])
        facts = "".join(f"<li>{_text(fact)}</li>" for fact in part.facts)
        body.append(f'<h2>{_text(part.name)}</h2><div class="side">{_table(part)}{plot}</div><ul>{facts}</ul>')
        for cause in part.causes:
            block = _text(summary.block(cause.example, cause.replay, cause.scope))
            body.append(f'<div class="failure side"><pre>{block}</pre>{figures.wrong_map(cause.example)}</div>')
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>Conformance report</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _table(part: summary.Summary) -> str:
    head = "".join(
        f"<th>world size {size}<br><small>{_text(where)}</small></th>" for size, where in part.columns.items()
    )
    rows = [f"<tr><th>check</th>{head}</tr>"]
    for check, cells in part.cells.items():
        texts = (summary.cell(cells[size]) for size in part.columns)
        data = "".join(f'<td class="{status}">{text}</td>' for text, status in texts)
        rows.append(f'<tr class="{"last-core" * (check == CORE_CHECKS[-1])}"><th>{_text(check)}</th>{data}</tr>')
    return f"<table>{''.join(rows)}</table>"


def _text(text: str) -> str:
    return escape(summary.printable(text))
