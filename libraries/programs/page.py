"""The text of docs/check-training/framework-findings.md."""

from dataclasses import dataclass

from conformance.core.ids import CaseId
from conformance.report.model import CaseRun
from libraries import prose
from libraries.findings import Finding
from libraries.programs.findings import FINDINGS
from libraries.trainers import page as trainers


@dataclass
class Row(trainers.Row):
    seconds: float = 0.0  # of the verdict at level quick; 0 for a release that is not timed
    bare_seconds: float = 0.0


def render(rows: list[Row]) -> str:
    headings, current = trainers.numbered(FINDINGS, rows), [row for row in rows if row.seconds]
    blocks = [
        "# Findings in the frameworks' own programs",
        "<!-- Written by `python -m libraries.programs`. -->",
        prose.wrap(
            f"What [`conformance check NAME`](frameworks.md) finds {prose.setting(rows[-1].report)}; torchtitan has "
            f"torch {rows[0].report.environment['torch']}. None ran on a GPU. A split is on two ranks and in fp32, "
            "unless the table says otherwise. `python -m libraries.programs` builds pinned environments and writes "
            "this page; it fails if a failure has no confirmed cause."
        ),
        prose.table(
            ["Name and version", "Passes", "Fails"],
            [[row.label, _passes(row), _fails(row, headings)] for row in rows],
        ),
        *_not_run(current),
        "## Findings",
        prose.wrap(
            "Each is confirmed without the suite, by `python libraries/confirm_programs/SCRIPT NAME`, which needs only "
            "that framework. A wrong answer is silent; a design choice is made on purpose or left to the user."
        ),
        *trainers.sections(headings, rows, "confirm_programs"),
        "## Time",
        prose.wrap(
            "The verdict at `--level quick` is timed once, and then the same commands, the references too, with the "
            "stand-ins for a GPU and no recorder. Most of both is importing the framework, and varies between runs."
        ),
        prose.table(
            ["Name", "The verdict", "The bare commands", "Ratio"],
            [
                [f"`{row.name}`", f"{row.seconds:.0f} s", f"{row.bare_seconds:.0f} s", f"{ratio:.1f}"]
                for row in current
                for ratio in [row.seconds / row.bare_seconds]
            ],
        ),
        "## Settings that are not the defaults",
        prose.bullets(f"`{row.name}`: {row.report.runs[0].notes[-1]}." for row in current),
    ]
    return "\n\n".join(blocks) + "\n"


def _split(run: CaseRun) -> str:
    details = [f"{run.ranks} rank{'s' * (run.ranks > 1)}"] * (run.ranks != 2) + [run.dtype] * (run.dtype != "fp32")
    return f"`{CaseId.parse(run.case).family}`" + (f" ({', '.join(details)})" if details else "")


def _passes(row: Row) -> str:
    return ", ".join(_split(run) for run in row.report.runs if {result.status for result in run.results} == {"passed"})


def _fails(row: Row, headings: dict[Finding, str]) -> str:
    items = []
    for finding in row.confirmed:
        runs = [run for run in row.report.runs if any(finding.claims(run, result) for result in run.failures)]
        items.append(f"[{finding.kind.lower()}]({prose.anchor(headings[finding])}): {', '.join(map(_split, runs))}")
    return "; ".join(items)


def _not_run(rows: list[Row]) -> list[str]:
    skipped = [(row, run) for row in rows for run in row.report.runs if run.results[0].status == "skipped"]
    items = [f"`{row.name}`, {_split(run)}: {run.results[0].message.partition(': ')[2]}." for row, run in skipped]
    return ["These splits cannot run on a CPU:", prose.bullets(items)] if items else []
