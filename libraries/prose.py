"""What the page on libraries and the page on real trainers share."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable

from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries.running import Outcome

FLAGS = "--level quick --backend gloo"
CLAUSE_END = re.compile(r"; |, (?:and )?(?=its (?:loss module|scheduler|compiled)|DeepSpeed, )")
LABEL = re.compile(r"^(bridge( on a CPU)?:|on a CPU,?) ")  # which the list's introduction makes needless
# Notes that differ only in a figure: the pattern of one, and the words that introduce them all.
NOTES_WITH_A_FIGURE = {
    r"it is not shift-invariant: its results move by more than 0\.001 once the logits are shifted by (\S+) or more": (
        "Some are not shift-invariant: results move by more than 0.001 from a shift of"
    ),
    r"in bf16 it is only as exact as .* can be off by (\S+)\. --strict gates on that": (
        "In bf16 some are only as exact as PyTorch's own 16-bit ops, which passes without `--strict`. They err by up to"
    ),
}


def setting(report: Report) -> str:
    """What a page's figures were measured on."""
    machine = report.environment
    return f"on {machine['cores']} vCPUs, with torch {machine['torch']} and Python {machine['python']}"


def distribution_and_version(report: Report) -> tuple[str, str]:
    words = next(iter(report.environment["libraries"].values())).split()
    return words[0], words[-1]


def world_sizes(report: Report) -> str:
    """Those that ran in full: a few cases also run on smaller groups."""
    sizes = set()
    for run in report.runs:
        if any(result.status in JUDGED and result.world_size == run.ranks for result in run.results):
            sizes.add(run.ranks)
    return ", ".join(map(str, sorted(sizes)))


def evidence(example: str, shown: str, outcomes: dict[str, Outcome]) -> str:
    """A script's input, and what each name gives on it. ``shown`` says what that is, if it is not the loss."""
    names_by_outcome = defaultdict(list)
    for name, outcome in outcomes.items():
        names_by_outcome[outcome].append(name)
    rights = {outcome.right for outcome in names_by_outcome}
    shares_the_right = len(names_by_outcome) > 1 and len(rights) == 1
    clauses = []
    for outcome, names in names_by_outcome.items():
        clause = f"{listing(names)} {'gives' if len(names) == 1 else 'give'} **{outcome.got}**"
        clauses.append(clause if shares_the_right else f"{clause}, not {outcome.right}")
    opening = f"For {shown}, " if shown else ""
    closing = f" Right: {rights.pop()}." if shares_the_right else ""
    return f"Input: {example}. {opening}{'; '.join(clauses)}.{closing}"


def script_link(folder: str, script: str) -> str:
    return f"([`{script}.py`](../../libraries/{folder}/{script}.py))"


def notes(reports: dict[str, Report]) -> str:
    """A list of the reports' notes, in which a clause is said once, with all the names that have it."""
    names_by_clause = defaultdict(list)
    for name, report in reports.items():
        for clause in _clauses(report):
            names_by_clause[clause].append(f"`{name}`")
    figures = defaultdict(list)
    clauses_by_names = defaultdict(list)
    for clause, names in names_by_clause.items():
        for pattern, introduction in NOTES_WITH_A_FIGURE.items():
            match = re.fullmatch(pattern, clause)
            if match:
                figures[introduction].append(f"{match[1]} ({', '.join(names)})")
                break
        else:
            clauses_by_names[", ".join(_shortened(names, reports))].append(clause)
    items = [f"{names}: {'; '.join(clauses)}." for names, clauses in clauses_by_names.items()]
    items += [f"{introduction} {listing(found)}." for introduction, found in figures.items()]
    return bullets(items)


def _clauses(report: Report) -> list[str]:
    clauses = []
    for run in report.runs:
        for note in run.notes:
            if "declare" not in note:
                clauses += [LABEL.sub("", clause) for clause in CLAUSE_END.split(note)]
    skipped = Counter(result.message for result in report.results if result.status == "skipped")
    clauses += [f"{count} results skipped, as {why}" for why, count in skipped.items()]
    if any(what.startswith("what -k") for what in report.left_out):
        clauses.append("only [a selection of the cases](../../libraries/environments.py) ran")
    return list(dict.fromkeys(clauses))


def _shortened(names: list[str], everyone: Iterable[str]) -> list[str]:
    """The quoted names, with ``stem*`` for three or more that are all those which begin with that stem."""
    quoted = [f"`{name}`" for name in everyone]
    shortened = []
    for name in names:
        parts = name.strip("`").split("-")
        for length in range(1, len(parts) + 1):
            stem = "-".join(parts[:length])
            family = [other for other in quoted if other.startswith((f"`{stem}`", f"`{stem}-"))]
            if len(family) > 2 and set(family) <= set(names):
                shortened.append(f"`{stem}*`")
                break
        else:
            shortened.append(name)
    return list(dict.fromkeys(shortened))


def listing(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def anchor(heading: str) -> str:
    return "#" + re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(wrap(f"- {item}", indent="  ") for item in items)


def wrap(text: str, indent: str = "") -> str:
    """Fill the lines. None ends inside a code span or a vector, or begins with "1.", which would start a list."""
    glued = re.sub(
        r"`[^`]*`|\[[-\d., naif]*\]| 1\. ", lambda match: match[0][:-1].replace(" ", "\0") + match[0][-1], text
    )
    filled = textwrap.fill(glued, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return filled.replace("\0", " ")
