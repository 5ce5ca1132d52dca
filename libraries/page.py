"""The text of docs/libraries.md."""

import textwrap
from collections import Counter, defaultdict

from conformance.adapters import BUILT_IN
from conformance.checks import CHECKS
from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries.findings import FINDINGS, explain

FLAGS = "--level quick --world-sizes 1,2,4 --backend gloo"


def render(reports: dict[str, Report], confirmed: dict[str, dict[str, tuple[str, str]]]) -> str:
    findings = [finding for finding in FINDINGS if finding.script in confirmed]
    numbers = {finding.script: number for number, finding in enumerate(findings, 1)}
    checks, machine = list(CHECKS), reports["impls"].environment
    untried = ", ".join(f"`{entry.name}`" for entry in BUILT_IN if entry.untried)
    lines = [
        "# Libraries",
        "<!-- Written by `python -m libraries`. -->",
        _wrap(
            f"Each library ran `conformance check NAME {FLAGS}` on a CPU, with torch {machine['torch']} and Python "
            f"{machine['python']}. None ran on a GPU. `python -m libraries` builds a pinned environment for each and "
            "writes this page; it fails if a failure has no confirmed cause."
        ),
        _table(
            ["Name", "Version", *(f"`{check}`" for check in checks)],
            [
                [f"`{name}`", _version(report), *(_cell(report, check, numbers) for check in checks)]
                for name, report in reports.items()
            ],
        ),
        _wrap(
            f"A number is a finding below. The adapters {untried} need a GPU, and were written from the libraries' "
            "source: they have not been run. Libraries that compute in fp32 by design are not checked in fp64."
        ),
        "\n".join(f"- {note}" for report in reports.values() for note in _notes(report)),
        "## Findings",
        _wrap(
            "Each was confirmed by a script that doesn't use the suite: `python libraries/confirm/SCRIPT NAME`. In an "
            "input, `|` is the shard boundary. Values are the last rank's. A wrong answer is silent, a refusal is "
            "loud, and a design choice is one that the library's source makes on purpose."
        ),
    ]
    for finding in findings:
        alike = defaultdict(list)
        for name, values in confirmed[finding.script].items():
            alike[values].append(f"`{name}`")
        script = f"[`{finding.script}.py`](../libraries/confirm/{finding.script}.py)"
        lines += [
            f"### {numbers[finding.script]}. {finding.title}",
            _wrap(f"{finding.kind}. Input: {finding.example}. Script: {script}. {finding.remark}"),
            _table(["Library", "Gives", "Right"], [[", ".join(names), *values] for values, names in alike.items()]),
        ]
    return "\n\n".join(lines) + "\n"


def _version(report: Report) -> str:
    return next(iter(report.environment["libraries"].values())).split()[-1]


def _cell(report: Report, check: str, numbers: dict[str, int]) -> str:
    found = {explain(run, result) for run in report.runs for result in run.failures if result.check == check}
    if found:
        return "**fails** " + ", ".join(map(str, sorted(numbers[finding.script] for finding in found if finding)))
    return "passes" if any(r.check == check and r.status in JUDGED for r in report.results) else "-"


def _notes(report: Report) -> list[str]:
    skipped = Counter((r.implementation, r.message) for r in report.results if r.status == "skipped")
    return report.notes + [f"{name}: {count} results skipped: {why}" for (name, why), count in skipped.items()]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)
