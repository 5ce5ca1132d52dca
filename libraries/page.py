"""The text of docs/libraries.md."""

import textwrap
from collections import Counter, defaultdict

from conformance.checks import CHECKS
from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries.findings import FINDINGS, explain

FLAGS = "--level quick --backend gloo"
NAMES = (
    "[Distillation](distillation.md#which-library-uses-which-convention) says which functions the names for "
    "divergences and entropies stand for. Four names [shift the labels](training.md) themselves: `transformers` is "
    "`ForCausalLMLoss`, `skyrl` and `skyrl-packed` are the two forms of `from_parallel_logits_to_logprobs`, and "
    "`megatron-roll` is a loss on `roll_tensor`. The last three are in zigzag order."
)
APEX = (
    "The adapter `apex` has not been run, and was written from the library's source. NVIDIA's Apex installs only from "
    "its git repository, which the machine that wrote this page could not reach; `apex` on PyPI is another project."
)


def render(reports: dict[str, Report], confirmed: dict[str, dict[str, tuple[str, str]]]) -> str:
    findings = [finding for finding in FINDINGS if finding.script in confirmed]
    numbers = {finding.script: number for number, finding in enumerate(findings, 1)}
    checks, machine = list(CHECKS), next(iter(reports.values())).environment
    lines = [
        "# Libraries",
        "<!-- Written by `python -m libraries`. -->",
        _wrap(
            f"Each library ran `conformance check NAME {FLAGS}` on a CPU, at the world sizes in its row, with torch "
            f"{machine['torch']} and Python {machine['python']}. None ran on a GPU. `python -m libraries --world-sizes "
            "LIST` builds a pinned environment for each and writes this page; it fails if a failure has no confirmed "
            "cause."
        ),
        _table(
            ["Name", "Version", "World sizes", *(f"`{check}`" for check in checks)],
            [
                [f"`{name}`", _version(report), _worlds(report), *(_cell(report, check, numbers) for check in checks)]
                for name, report in reports.items()
            ],
        ),
        _wrap(
            "A number is a finding below. A dash means that the check had nothing to judge: it doesn't apply, the "
            "loss raises when it is compiled, or the case had already failed. Libraries that compute in fp32 by "
            "design are not checked in fp64."
        ),
        _wrap(NAMES),
        _wrap(APEX),
        "## Bridges and notes",
        _table(["Name", "Note"], [[", ".join(names), note] for note, names in _notes(reports).items()]),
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


def _worlds(report: Report) -> str:
    """Those that ran in full: a few cases also run on smaller groups."""
    sizes = {run.ranks for run in report.runs for r in run.results if r.status in JUDGED and r.world_size == run.ranks}
    return ", ".join(map(str, sorted(sizes)))


def _cell(report: Report, check: str, numbers: dict[str, int]) -> str:
    found = {explain(run, result) for run in report.runs for result in run.failures if result.check == check}
    if found:
        return "**fails** " + ", ".join(map(str, sorted(numbers[finding.script] for finding in found if finding)))
    return "passes" if any(r.check == check and r.status in JUDGED for r in report.results) else "-"


def _notes(reports: dict[str, Report]) -> dict[str, list[str]]:
    """Each note, and the names that have it."""
    names = defaultdict(list)
    for name, report in reports.items():
        skipped = Counter(result.message for result in report.results if result.status == "skipped")
        notes = list(dict.fromkeys(note for run in report.runs for note in run.notes if "declare" not in note))
        notes += [f"{count} results skipped: {why}" for why, count in skipped.items()]
        notes += [f"left out: {what}" for what in report.left_out if what.startswith("what -k")]
        for note in notes:
            names[note].append(f"`{name}`")
    return names


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)
