"""The content that all report formats share: checks by world size, and failures grouped by cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.core import severities
from conformance.report.model import CORE_CHECKS, JUDGED, CaseRun, Result, Results

CAUSES_SHOWN = 12
_LEFT_OUT_SHOWN = 4


@dataclass(frozen=True)
class Cause:
    """A group of failures that are likely one fault, and the text that reports show for the group."""

    example: Result  # the failure with the simplest case
    block: str


@dataclass(frozen=True)
class Cell:
    text: str
    status: str  # decides the cell's colour


@dataclass(frozen=True)
class Summary:
    """What a report shows for one implementation."""

    name: str
    runs: list[CaseRun]
    line: str  # a one-line summary, shown in place of the table
    columns: dict[int, str]  # by world size: the back ends and devices that ran it
    rows: dict[str, list[Cell]]  # by check
    causes: list[Cause]
    facts: list[str]  # details shown with the table, such as the largest error
    notes: list[str]  # shown with the line and with the table


def summarise(report: Results) -> list[Summary]:
    """Summarise each implementation: those with the gravest failures first, and otherwise in the order of the run."""
    parts = [
        _summary(name, [run for run in report.runs if run.implementation == name]) for name in report.implementations
    ]
    last = len(severities.SEVERITIES)
    return sorted(
        parts, key=lambda part: min((severities.order(c.example.severity) for c in part.causes), default=last)
    )


def status(result: Result) -> str:
    """Return the result's status, or "tolerated" for a failure that ``--fail-on`` leaves out."""
    return "tolerated" if result.tolerated else result.status


def gravest_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: severities.order(result.severity))


def block(result: Result, *more: str) -> str:
    """Format one failure as the terminal and pytest print it, followed by the non-empty lines in ``more``."""
    word = f"NEW IN EDITION {result.edition}, NOT YET GATING:" if result.newer else status(result).upper()
    heading = f"{word} {result.check}  {result.implementation}  {result.case}"
    heading += f"  [{result.severity}]" if result.severity else ""
    return "\n  ".join([heading, *result.message.splitlines(), *filter(None, more)])


def setting(report: Results) -> str:
    """Describe the run's level, seed, versions and hardware in one line."""
    given = report.environment
    hardware = ", ".join(f"{count} x {name}" for name, count in Counter(given.get("gpus", ())).items())
    named = [
        f"{key} {given[key]}" for key in ("level", "seed", "torch", "triton", "nccl") if given.get(key) is not None
    ]
    return ", ".join([*named, *dict.fromkeys(given.get("libraries", {}).values()), hardware or str(given.get("cpu"))])


def verdict(report: Results) -> str:
    """Return the last line: the verdict, counts, what undecorated functions were taken to compute, and omissions."""
    known = any(result.status == "xfailed" and not result.newer for result in report.results)
    newer = any(result.newer and result.status == "xfailed" for result in report.results)
    kinds = ("KNOWN", known), ("NEW", newer), ("TOLERATED", report.tolerated)
    excuses = " AND ".join(words for words, given in kinds if given)
    words = {
        0: f"CONFORMS, BUT FOR {excuses} FAILURES" if excuses else "CONFORMS",
        1: "DOES NOT CONFORM",
        2: "NOT FULLY CHECKED",
    }[report.exit_code]
    line = f"{words}{'' if report.complete else ' (incomplete run)'}: {_tally(report.results) or 'no results'}"
    counts = Counter(r.severity for r in gravest_first(report.results) if r.status == "failed" and r.severity)
    line += f". By severity: {', '.join(f'{count:,} {word}' for word, count in counts.items())}" if counts else ""
    line = ". ".join([line, *report.readings])
    more = len(report.left_out) - _LEFT_OUT_SHOWN
    left_out = report.left_out[:_LEFT_OUT_SHOWN] + ([f"{more} more"] if more > 0 else [])
    return f"{line}. Left out: {'; '.join(left_out)}" if left_out else line


def _tally(results: list[Result]) -> str:
    checks: dict[str, list[str]] = defaultdict(list)
    for result in results:
        is_new = result.newer and result.status == "xfailed"
        checks["failed in a newer edition than the baseline's" if is_new else status(result)].append(result.check)
    counts = []
    for word, names in sorted(checks.items(), key=lambda item: -len(item[1])):
        named = f" ({', '.join(_in_order(names))})" if word.startswith(("failed", "xpassed", "tolerated")) else ""
        counts.append(f"{len(names):,} {word}{named}")
    return ", ".join(counts)


def _in_order(checks: list[str]) -> list[str]:
    return [check for check in CORE_CHECKS if check in checks] + sorted(set(checks).difference(CORE_CHECKS))


def _summary(name: str, runs: list[CaseRun]) -> Summary:
    results = [result for run in runs for result in run.results]
    statuses: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    ran: dict[int, set[str]] = defaultdict(set)
    for result in results:
        statuses[result.check, result.world_size][status(result)] += 1
        ran[result.world_size] |= {f"{result.backend}, {result.device}"} if result.backend else set()
    columns = {size: " and ".join(sorted(ran[size])) or "not run" for size in sorted(ran)}
    checks = _in_order([check for check, _ in statuses])
    rows = {check: [_cell(statuses[check, size]) for size in columns] for check in checks}

    sizes: dict[str, list[str]] = defaultdict(list)
    for size in (size for size in columns if ran[size]):
        sizes[columns[size]].append(str(size))
    where = " and ".join(f"{', '.join(each)} ({place})" for place, each in sizes.items())
    measures = [found for measure in (_largest_share, _collectives, _host_syncs) if (found := measure(runs))]
    tally = f"{name}: {_tally(results)} at world size {where}" if where else f"{name}: {_tally(results)}"
    line = "; ".join([tally, *(short for short, _ in measures)])
    facts = [long for _, long in measures] + _not_run(runs, "unsupported")
    notes = _not_run(runs, "skipped") + list(dict.fromkeys(f"note: {note}" for run in runs for note in run.notes))
    return Summary(name, runs, line, columns, rows, _causes(runs, checks), facts, notes)


def _cell(statuses: Counter[str]) -> Cell:
    judged = sum(statuses[word] for word in (*JUDGED, "tolerated"))
    for word in ("failed", "xpassed", "tolerated", "xfailed"):
        if statuses[word]:
            return Cell(f"{statuses[word]} of {judged} {word}", word)
    if judged:
        return Cell(f"{judged} passed", "passed")
    return Cell("skipped", "skipped") if statuses["skipped"] else Cell("-", "unsupported")


def _causes(runs: list[CaseRun], checks: list[str]) -> list[Cause]:
    groups: dict[tuple[bool, int, int, str], list[tuple[CaseRun, Result]]] = defaultdict(list)
    for run in runs:
        for result in (*run.failures, *(r for r in run.results if r.tolerated or (r.newer and r.status == "xfailed"))):
            rank = result.newer or result.tolerated, severities.order(result.severity), checks.index(result.check)
            groups[*rank, result.cause or result.status].append((run, result))
    ordered = sorted(groups.items(), key=lambda group: (*group[0][:3], -len(group[1])))
    return [_cause(members, runs) for _, members in ordered]


def _cause(members: list[tuple[CaseRun, Result]], runs: list[CaseRun]) -> Cause:
    """Summarise a group of failures by its simplest case, what its inputs have in common, and its largest error."""
    run, example = min(members, key=lambda member: _simplicity(member[0]))
    if len(members) == 1:
        return Cause(example, block(example, run.replay))
    judged = [r for r in runs if any(each.check == example.check and each.status in JUDGED for each in r.results)]
    shared = [
        trait
        for trait in run.traits
        if all(trait in other.traits for other, _ in members) and not all(trait in r.traits for r in judged)
    ]
    sizes = ", ".join(str(size) for size in sorted({result.world_size for _, result in members}))
    scope = f"{len(members)} cases fail this way, at world size {sizes}"
    scope += f"; all have {', '.join(shared)}" if shared else ""
    worst = max((result for _, result in members), key=lambda result: result.share or 0)
    is_worse = (worst.share or 0) > (example.share or 0)
    beside = f"the worst is {worst.case}: {worst.message.splitlines()[0]}" if is_worse else ""
    return Cause(example, block(example, scope, beside, run.replay))


def _simplicity(run: CaseRun) -> tuple[int, bool, int]:
    """Return a sort key: fewest unusual inputs, then fewest ranks. One rank goes last, as it has no shard boundary."""
    return len(set(run.traits) - {"several ranks"}), run.ranks == 1, run.ranks


# Each of the next three functions returns one fact as (short text, long text), or None if there is nothing to say.


def _largest_share(runs: list[CaseRun]) -> tuple[str, str] | None:
    passed = [r for run in runs for r in run.results if r.status == "passed" and r.share is not None]
    if not passed:
        return None
    top = max(passed, key=lambda result: result.share or 0)
    return (
        f"at most {top.share:.2f} of the tolerance",
        f"largest error in a pass: {top.share:.2f} of the tolerance ({top.check}, {top.case})",
    )


def _collectives(runs: list[CaseRun]) -> tuple[str, str] | None:
    traced = [(run, run.collectives["count"], run.collectives["bytes"]) for run in runs if run.collectives]
    if not traced:
        return None
    run, count, sent = max(traced, key=lambda entry: (entry[0].results[0].world_size, any(entry[1].values())))
    said = {phase: f"{number} {'in ' * phase.startswith('the ')}{phase}" for phase, number in count.items()}
    phases = ", ".join(f"{said[phase]} ({sent[phase]:,} bytes)" for phase in count)
    short = " and ".join(said.values())
    return f"collectives: {short}", f"collectives for each rank in {run.case}: {phases}"


def _host_syncs(runs: list[CaseRun]) -> tuple[str, str] | None:
    watched = [run.host_syncs for run in runs if run.host_syncs is not None]
    lines = Counter(f"{sync.what} at {sync.where} ({sync.phase})" for syncs in watched for sync in syncs)
    counts = sorted({sum(sync.count for sync in syncs) for syncs in watched})
    if not lines:
        return ("host syncs on a GPU: none",) * 2 if watched else None
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    return (f"host syncs on a GPU: {span} in a call, from {', '.join(line for line, _ in lines.most_common())}",) * 2


def _not_run(runs: list[CaseRun], word: str) -> list[str]:
    """Return a line for each of the commonest reasons why cases were "unsupported" or "skipped"."""
    undeclared = [run for run in runs if run.undeclared] if word == "unsupported" else []
    others = (run for run in runs if not run.undeclared)
    reasons = Counter(why for run in others for why in {r.message for r in run.results if r.status == word})
    if undeclared:
        words = sorted({word for run in undeclared for word in run.undeclared})
        reasons[f"does not declare {', '.join(words)}"] = len(undeclared)
    return [f"{word}, {count} case(s): {reason}" for reason, count in reasons.most_common(6)]
