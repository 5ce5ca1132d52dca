"""``conformance compare``: what changed between two reports."""

from collections import Counter, defaultdict

from conformance.core.wording import printable
from conformance.report import summary
from conformance.report.model import CaseRun, Result, Results

# A change in error / tolerance is shown if the larger value exceeds both FACTOR times the smaller one and FLOOR.
FACTOR, FLOOR = 2.0, 0.05
SHOWN = 8


def describe(old: Results, new: Results) -> str:
    """Return the text that lists changes in environment, statuses, errors, collectives and host syncs."""
    pairs = [(name, name) for name in sorted({*old.implementations, *new.implementations})]
    if len(old.implementations) == len(new.implementations) == 1:  # compare the two even if the name changed
        pairs = [(old.implementations[0], new.implementations[0])]
    lines = [
        f"{key}: {old.environment.get(key)} -> {new.environment.get(key)}"
        for key in sorted(old.environment.keys() & new.environment.keys())
        if old.environment.get(key) != new.environment.get(key)
    ]
    for before, after in pairs:
        runs = [
            {r.case: r for r in report.runs if r.implementation == name}
            for report, name in ((old, before), (new, after))
        ]
        results = [{(r.case, r.check): r for run in side.values() for r in run.results} for side in runs]
        if changes := [*_verdicts(*results), *_shares(*results), *_collectives(*runs), *_host_syncs(*runs)]:
            lines += [before if before == after else f"{before} -> {after}", *(f"  {change}" for change in changes)]
    return printable(
        "\n".join([*(lines or ["no change"]), f"old: {summary.verdict(old)}", f"new: {summary.verdict(new)}"])
    )


def _verdicts(old: dict[tuple[str, str], Result], new: dict[tuple[str, str], Result]) -> list[str]:
    moves: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for case, check in old | new:
        before, after = (side[case, check].status if (case, check) in side else "not run" for side in (old, new))
        if before != after:
            moves[check, before, after].append(case)
    worst_first = sorted(moves.items(), key=lambda move: (move[0][2] != "failed", "not run" in move[0]))
    return [f"{check}: {before} -> {after} in {_some(cases)}" for (check, before, after), cases in worst_first]


def _shares(old: dict[tuple[str, str], Result], new: dict[tuple[str, str], Result]) -> list[str]:
    """Describe the largest changes in error / tolerance, among results whose status stayed the same."""
    moved = []
    for key in old.keys() & new.keys():
        a, b = old[key].share, new[key].share
        if a is None or b is None or old[key].status != new[key].status:
            continue
        if max(a, b) > max(FLOOR, FACTOR * min(a, b)):
            moved.append((-abs(b - a), f"{key[1]}: error over the tolerance {a:.3g} -> {b:.3g} in {key[0]}"))
    lines = [line for _, line in sorted(moved)]
    return lines[:SHOWN] + ([f"and {len(lines) - SHOWN} smaller changes in error"] if len(lines) > SHOWN else [])


def _collectives(old: dict[str, CaseRun], new: dict[str, CaseRun]) -> list[str]:
    moves: dict[str, list[str]] = defaultdict(list)
    for case, run in new.items():
        before, after = old[case].collectives if case in old else None, run.collectives
        if not before or not after:
            continue
        for phase, new_count in after["count"].items():
            count, sent, new_sent = before["count"][phase], before["bytes"][phase], after["bytes"][phase]
            if (count, sent) != (new_count, new_sent):
                volume = "more bytes" if new_sent > sent else "fewer bytes"
                change = volume if count == new_count else f"{count} -> {new_count}"
                moves[f"collectives in {phase}: {change}"].append(f"{case} ({sent:,} -> {new_sent:,} bytes)")
    return [f"{move} in {_some(cases)}" for move, cases in moves.items()]


def _host_syncs(old: dict[str, CaseRun], new: dict[str, CaseRun]) -> list[str]:
    """Describe changes in host syncs. They are compared by kind and count, since source lines move with any edit."""
    moves: dict[str, list[str]] = defaultdict(list)
    for case, run in new.items():
        before, after = old[case].host_syncs if case in old else None, run.host_syncs
        if before is None or after is None:
            continue
        kinds = [Counter((s.what, s.phase) for s in side for _ in range(s.count)) for side in (before, after)]
        if kinds[0] != kinds[1]:
            lines = [f"new: {s.what} at {s.where}" for s in after if (s.what, s.phase) in kinds[1] - kinds[0]]
            lines += [f"gone: {s.what} at {s.where}" for s in before if (s.what, s.phase) in kinds[0] - kinds[1]]
            moves[f"host syncs: {kinds[0].total()} -> {kinds[1].total()} ({'; '.join(lines)})"].append(case)
    return [f"{move} in {_some(cases)}" for move, cases in moves.items()]


def _some(cases: list[str]) -> str:
    return cases[0] if len(cases) == 1 else f"{len(cases)} cases, such as {cases[0]}"
