"""What every form of report shows: checks by world size, and failures grouped by cause."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from conformance.report.model import CORE_CHECKS, JUDGED, OTHER_CHECKS, CaseRun, Report, Result

CAUSES_SHOWN = 12


@dataclass(frozen=True)
class Cause:
    """Failures that are likely one fault, and the plainest of them."""

    check: str
    cause: str
    example: Result
    replay: str
    scope: str  # how many cases fail so, and what they share


@dataclass(frozen=True)
class Summary:
    """Of one implementation."""

    name: str
    columns: dict[int, str]  # by world size: the back ends and devices that ran it
    cells: dict[str, dict[int, Counter[str]]]  # statuses by check and world size
    causes: list[Cause]
    facts: list[str]


def summarise(report: Report) -> list[Summary]:
    return [
        _summary(name, [run for run in report.runs if run.implementation == name]) for name in report.implementations
    ]


def cell(statuses: Counter[str]) -> tuple[str, str]:
    """A table cell's text, and the status that colours it."""
    judged = sum(statuses[status] for status in JUDGED)
    for status in ("failed", "xpassed", "xfailed"):
        if statuses[status]:
            return f"{statuses[status]} of {judged} {status}", status
    if judged:
        return f"{judged} passed", "passed"
    return ("skipped", "skipped") if statuses["skipped"] else ("-", "unsupported")


def block(result: Result, replay: str, scope: str = "") -> str:
    """One failure, as the terminal and pytest print it."""
    lines = [*result.message.splitlines(), *filter(None, [scope, replay])]
    heading = f"{result.status.upper()} {result.check}  {result.implementation}  {result.case}"
    return "\n  ".join([heading, *lines])


def printable(text: str) -> str:
    """A loss's own text cannot steer a terminal, or break XML."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "?", text)


def setting(report: Report) -> str:
    """The versions, hardware and seed, in a line."""
    given = report.environment
    hardware = ", ".join(f"{count} x {name}" for name, count in Counter(given.get("gpus", ())).items())
    named = [
        f"{key} {given[key]}" for key in ("level", "seed", "torch", "triton", "nccl") if given.get(key) is not None
    ]
    return ", ".join([*named, *dict.fromkeys(given.get("libraries", {}).values()), hardware or str(given.get("cpu"))])


def verdict(report: Report) -> str:
    counts = Counter(result.status for result in report.results)
    tally = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items(), key=lambda item: -item[1]))
    word = {
        0: "CONFORMS, BUT FOR KNOWN FAILURES" if counts["xfailed"] else "CONFORMS",
        1: "DOES NOT CONFORM",
        2: "NOT FULLY CHECKED",
    }[report.exit_code]
    return f"{word}{'' if report.complete else ' (incomplete run)'}: {tally or 'no results'}"


def _summary(name: str, runs: list[CaseRun]) -> Summary:
    cells: dict[str, dict[int, Counter[str]]] = {check: defaultdict(Counter) for check in CORE_CHECKS + OTHER_CHECKS}
    ran: dict[int, set[str]] = defaultdict(set)
    for result in (result for run in runs for result in run.results):
        cells.setdefault(result.check, defaultdict(Counter))[result.world_size][result.status] += 1
        ran[result.world_size] |= {f"{result.backend}, {result.device}"} if result.backend else set()
    columns = {size: " and ".join(sorted(ran[size])) or "not run" for size in sorted(ran)}
    return Summary(name, columns, cells, _causes(runs), _facts(runs))


def _causes(runs: list[CaseRun]) -> list[Cause]:
    groups: dict[tuple[str, str], list[tuple[CaseRun, Result]]] = defaultdict(list)
    for run in runs:
        for result in run.failures:
            groups[result.check, result.cause or result.status].append((run, result))
    order = {check: index for index, check in enumerate(CORE_CHECKS + OTHER_CHECKS)}
    causes = []
    for (check, cause), members in sorted(groups.items(), key=lambda g: (order.get(g[0][0], 99), -len(g[1]))):
        run, example = min(members, key=lambda member: _plainness(member[0]))
        judged = [r for r in runs if any(each.check == check and each.status in JUDGED for each in r.results)]
        shared = [
            trait
            for trait in run.traits
            if all(trait in other.traits for other, _ in members) and not all(trait in r.traits for r in judged)
        ]
        sizes = ", ".join(str(size) for size in sorted({result.world_size for _, result in members}))
        scope = f"{len(members)} cases fail this way, at world size {sizes}" if len(members) > 1 else ""
        causes.append(
            Cause(
                check,
                cause,
                example,
                run.replay,
                scope + (f"; all have {', '.join(shared)}" if scope and shared else ""),
            )
        )
    return causes


def _plainness(run: CaseRun) -> tuple[int, bool, int]:
    """Few features, and few ranks, though two before one: they show where the shard boundaries fall."""
    return len(set(run.traits) - {"several ranks"}), run.ranks == 1, run.ranks


def _host_syncs(runs: list[CaseRun]) -> list[str]:
    watched = [run.host_syncs for run in runs if run.host_syncs is not None]
    lines = Counter(f"{sync.what} at {sync.where} ({sync.phase})" for syncs in watched for sync in syncs)
    if not lines:
        return ["host syncs on a GPU: none"] if watched else []
    counts = sorted({sum(sync.count for sync in syncs) for syncs in watched})
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    return [f"host syncs on a GPU: {span} in a call, from {'; '.join(line for line, _ in lines.most_common())}"]


def _facts(runs: list[CaseRun]) -> list[str]:
    facts = []
    shares = [(r.share, r) for run in runs for r in run.results if r.status == "passed" and r.share is not None]
    if shares:
        share, result = max(shares, key=lambda pair: pair[0])
        facts.append(f"largest share of the bound in a pass: {share:.2f} ({result.check}, {result.case})")
    if traced := [run for run in runs if run.collectives]:
        run = max(traced, key=lambda run: run.results[0].world_size)
        assert run.collectives is not None
        count, sent = run.collectives["count"], run.collectives["bytes"]
        phases = ", ".join(f"{count[phase]} {phase} ({sent[phase]:,} bytes)" for phase in count)
        facts.append(f"collectives for each rank in {run.case}: {phases}")
    facts += _host_syncs(runs)
    for status in ("unsupported", "skipped"):
        reasons = Counter(why for run in runs for why in {r.message for r in run.results if r.status == status})
        undeclared = [reason for reason in reasons if reason.startswith("does not declare ")]
        if len(undeclared) > 1:
            words = {word for reason in undeclared for word in reason.removeprefix("does not declare ").split(", ")}
            reasons[f"does not declare {', '.join(sorted(words))}"] = sum(reasons.pop(each) for each in undeclared)
        facts += [f"{status}, {count} case(s): {reason}" for reason, count in reasons.most_common(6)]
    return facts + list(dict.fromkeys(f"note: {note}" for run in runs for note in run.notes))
