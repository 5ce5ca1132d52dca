"""Print the suite's detection and false-alarm figures; exit 1 if they fall short.

python -m tests.measure [faults] [mutants] [families] [alarms]
"""

import sys
import time
from collections import defaultdict

import conformance
from conformance.cases.families import SECTIONS
from tests.losses.correct import CORRECT
from tests.losses.faulty import FAULTS
from tests.measure.mutants import EXPLAINED, mutants
from tests.measure.running import failures, first_failure

SEEDS = 50


def faults():
    rows = defaultdict(lambda: [0, 0, 0, 0])
    for name, (adapter, check) in FAULTS.items():
        quick = first_failure(adapter, check, "quick")
        standard = quick or first_failure(adapter, check, "standard")  # which has every quick case too
        classic = first_failure(adapter, None, "quick", wanted=lambda case: case.name == "classic")
        if not quick:
            print(f"{name}: {f'only at standard, by {standard.case}' if standard else 'MISSED'}")
        for row in (rows[adapter.layout], rows["all"]):
            row[:] = (count + bool(found) for count, found in zip(row, (True, standard, quick, classic), strict=True))
    total, standard, quick, _ = rows["all"] = rows.pop("all")
    table(["Layout", "Faulty losses", "Caught at `standard`", "At `quick`", "By `classic` alone"], rows)
    return standard == total and quick >= 0.9 * total


def mutation():
    made = mutants()
    quick = [name for name, adapter in made.items() if not first_failure(adapter, None, "quick", worlds=(2,))]
    survivors = [name for name in quick if not first_failure(made[name], None, "standard", worlds=(2, 4))]
    print(f"{len(made)} mutants: {len(made) - len(quick)} caught at quick, {len(made) - len(survivors)} at standard")
    table(["Survivor", "Why"], {f"`{name}`": [EXPLAINED.get(name, "UNEXPLAINED")] for name in survivors})
    return set(survivors) == set(EXPLAINED)


def families():
    """What each section of the case table catches that no other does, at level standard on 2 and 4 ranks."""
    section_of = {entry.case.name: section for section, entries in SECTIONS.items() for entry in entries}

    def section(case):
        return "subgroups" if case.world_size < case.grouping.world else section_of.get(case.name, "mesh shapes")

    alone = defaultdict(list)
    for name, (adapter, _) in FAULTS.items():
        catchers = set()

        def wanted(case, catchers=catchers):
            # On 4 ranks, only what 2 ranks cannot have.
            new = case.grouping.world == 2 or section(case) in ("subgroups", "mesh shapes")
            return new and section(case) not in catchers

        for case, _ in failures(adapter, "standard", (2, 4), wanted):
            catchers.add(section(case))
            if len(catchers) > 1:
                break
        if len(catchers) == 1:
            alone[catchers.pop()].append(name)
    table(
        ["Section", "Faults that it alone catches"],
        {s: [", ".join(alone[s]) or "none"] for s in [*SECTIONS, "subgroups", "mesh shapes"]},
    )
    return True


def alarms():
    rows = {}
    for adapter in CORRECT:
        seeds = range(SEEDS if adapter.layout == "vocab" else SEEDS // 10)
        reports = [conformance.check(adapter, level="quick", world_sizes=[2], seed=seed) for seed in seeds]
        reports.append(conformance.check(adapter, level="standard"))
        for report in (report for report in reports if not report.ok):
            print(f"FALSE ALARM with seed {report.environment['seed']}\n{report}")
        share = max(result.share or 0 for report in reports for result in report.results)
        rows[adapter.name] = [len(seeds), sum(not report.ok for report in reports), f"{share:.2f}"]
    table(["Correct loss", "Seeds", "False alarms", "Largest share of the bound"], rows)
    return not any(count for _, count, _ in rows.values())


def table(header, rows):
    for cells in (header, ["---"] * len(header), *([name, *row] for name, row in rows.items())):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parts = {"faults": faults, "mutants": mutation, "families": families, "alarms": alarms}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    held = True
    for part in sys.argv[1:] or parts:
        began = time.monotonic()
        held &= parts[part]()
        print(f"({part}: {time.monotonic() - began:.0f} s)\n", flush=True)
    sys.exit(0 if held else 1)
