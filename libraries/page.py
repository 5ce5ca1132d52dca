"""The text of docs/check-a-loss/libraries.md."""

from collections import Counter, defaultdict

from conformance.core.severities import SEVERITIES, order
from conformance.report.report import Report
from libraries import prose
from libraries.findings import FINDINGS, LossFinding, explain
from libraries.names import FUNCTIONS, LIBRARY_BY_DISTRIBUTION
from libraries.running import Outcome

HEADINGS = {
    "wrong": "Wrong on valid input",
    "refuses": "Refuses valid input",
    "side_effect": "Side effects",
    "unguarded": "Unguarded against bad input",
    "imprecise": "Imprecise",
}

Severities = dict[LossFinding, str]  # the gravest severity among the failures that each finding claims
Numbers = dict[LossFinding, int]


def render(reports: dict[str, Report], confirmed: dict[LossFinding, dict[str, Outcome]]) -> str:
    severities = _severities(list(reports.values()))
    numbers = {finding: number for number, finding in enumerate(severities, 1)}
    ((usual_sizes, _),) = Counter(map(prose.world_sizes, reports.values())).most_common(1)
    blocks = [
        "# Libraries",
        "<!-- Written by `python -m libraries`. -->",
        prose.wrap(
            f"What `conformance check NAME {prose.FLAGS}` finds in {len(reports)} functions of "
            f"{len(_by_library(reports))} libraries, {prose.setting(next(iter(reports.values())))}. None ran on a GPU. "
            "`python -m libraries --world-sizes LIST` builds a pinned environment for each and writes this page; it "
            "fails if a failure has no confirmed cause."
        ),
        _library_table(reports, numbers),
        prose.wrap(
            "A [severity](checks.md#severity) says what the loss does, not whether its authors meant it. A finding "
            "says so where the source shows a choice."
        ),
        prose.wrap(
            "Each finding below is confirmed without the suite, by `python libraries/confirm/SCRIPT NAME`. In an "
            "input, `|` is the shard boundary, and an unsharded loss gets both sides. Values are the last rank's."
        ),
    ]
    for severity in dict.fromkeys(severities.values()):
        blocks.append(f"## {HEADINGS[severity]}")
        for finding in severities:
            if severities[finding] == severity:
                blocks += [f"### {numbers[finding]}. {finding.title}", _paragraph(finding, confirmed[finding])]
    blocks += [
        "## What each name runs",
        prose.wrap(
            f"Each ran on {usual_sizes} ranks, or on the number in brackets. Findings in bold are `wrong`. "
            '"Shifts" marks a function that shifts the labels itself. Those that compute in fp32 by design are not '
            "checked in fp64, and those that only reduce each token's loss are checked in fp32 alone."
        ),
        _name_table(reports, numbers, usual_sizes),
        prose.wrap(
            "The adapter `apex` was written from the source of NVIDIA's Apex and has not been run. Apex installs only "
            "from its git repository; `apex` on PyPI is another project."
        ),
        "## Bridges and notes",
        "What let each function run alone on a CPU, and what the suite noted without failing it:",
        prose.notes(reports),
    ]
    return "\n\n".join(blocks) + "\n"


def _library_table(reports: dict[str, Report], numbers: Numbers) -> str:
    """A row for each library, the gravest first."""
    found = {library: _severities(own) for library, own in _by_library(reports).items()}
    rows = []
    for library in sorted(found, key=lambda library: _gravity(found[library])):
        links = {}  # by short title, which related findings share
        for finding, severity in found[library].items():
            target = prose.anchor(f"{numbers[finding]}. {finding.title}")
            links.setdefault((severity == "wrong", finding.short_title), f"[{finding.short_title}]({target})")
        wrong = [link for (is_wrong, _), link in links.items() if is_wrong]
        less_grave = [link for (is_wrong, _), link in links.items() if not is_wrong]
        rows.append([library, "; ".join(wrong) or "none", "; ".join(less_grave) or "none"])
    return prose.table(["Library", HEADINGS["wrong"], "Less grave"], rows)


def _name_table(reports: dict[str, Report], numbers: Numbers, usual_sizes: str) -> str:
    rows = []
    for name in sorted(reports):
        found = _severities([reports[name]])
        cells = []
        for finding in sorted(found, key=numbers.__getitem__):
            cells.append(f"**{numbers[finding]}**" if found[finding] == "wrong" else str(numbers[finding]))
        sizes = prose.world_sizes(reports[name])
        label = f"`{name}`" if sizes == usual_sizes else f"`{name}` ({sizes})"
        rows.append([label, FUNCTIONS[name], ", ".join(cells) or "none"])
    return prose.table(["Name", "Function", "Findings"], rows)


def _paragraph(finding: LossFinding, outcomes: dict[str, Outcome]) -> str:
    quoted = {f"`{name}`": outcome for name, outcome in outcomes.items()}
    sentences = [prose.evidence(finding.example, finding.shown, quoted), finding.remark]
    return prose.wrap(" ".join([*filter(None, sentences), prose.script_link("confirm", finding.script)]))


def _by_library(reports: dict[str, Report]) -> dict[str, list[Report]]:
    """The reports by their library's name and version."""
    libraries = defaultdict(list)
    for report in reports.values():
        distribution, version = prose.distribution_and_version(report)
        libraries[f"{LIBRARY_BY_DISTRIBUTION.get(distribution, distribution)} {version}"].append(report)
    return libraries


def _severities(reports: list[Report]) -> Severities:
    """The findings in these reports, the gravest first."""
    claimed = defaultdict(list)
    for report in reports:
        for run in report.runs:
            for result in run.failures:
                claimed[explain(run, result)].append(result.severity)
    gravest = {finding: min(claimed[finding], key=order) for finding in FINDINGS if finding in claimed}
    return dict(sorted(gravest.items(), key=lambda item: order(item[1])))


def _gravity(severities: Severities) -> list[int]:
    """A sort key that puts first the most findings of the gravest severity, then of the next."""
    counts = Counter(severities.values())
    return [-counts[severity] for severity in SEVERITIES]
