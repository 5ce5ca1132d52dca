"""Print the suite's detection and false-alarm figures; exit 1 if they fall short.

python -m tests.measure [faults] [causes] [severities] [blind] [steps] [mutants] [families] [alarms] [standard]
"""

import sys
import time
from collections import Counter, defaultdict

import conformance
from conformance.core.severities import SEVERITIES
from conformance.losses.cases import table as table_of_cases
from tests.corpus.losses.blind import ALLOWED, BASES, ROUNDS
from tests.corpus.losses.correct import CORRECT
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.faulty.causes import NOT_WRONG
from tests.corpus.losses.faulty.registry import ONLY_WITH
from tests.corpus.steps import correct as correct_steps
from tests.corpus.steps import pipelines, updates
from tests.corpus.steps.blind import correct as blind_correct
from tests.corpus.steps.blind import faults as blind_faults
from tests.corpus.steps.blind_updates import correct as correct_updates
from tests.corpus.steps.blind_updates import faults as faulty_updates
from tests.corpus.steps.faulty import SHOWN
from tests.measure import verdicts
from tests.measure.mutants import EXPLAINED, mutants
from tests.measure.running import first_failure, over_seeds, staged_failures, telling_failure

SEEDS = 50
NUMERIC = ("loss", "gradient")
SECTIONS = ("SCALES", "ROWS", "TARGETS", "SIZES", "MEMORY", "MODES", "OPTIONS", "SHARDS")


def faults():
    rows = defaultdict(lambda: [0, 0, 0, 0])
    for name, (adapter, check) in FAULTS.items():
        quick = None if ONLY_WITH[name] else first_failure(adapter, check, "quick", worlds=(2,))
        deeper = (result for result in staged_failures(adapter, **ONLY_WITH[name]) if result.check == check)
        caught = quick or next(deeper, None)
        classic = first_failure(adapter, None, "quick", worlds=(2,), wanted=lambda case: case.name == "classic")
        if not quick:
            print(f"{name}: {caught.case if caught else 'MISSED'}", *ONLY_WITH[name].items(), flush=True)
        for row in (rows[adapter.layout if adapter.operation == "cross_entropy" else adapter.operation], rows["all"]):
            row[:] = (count + bool(found) for count, found in zip(row, (True, caught, quick, classic), strict=True))
    total, caught, _, _ = rows["all"] = rows.pop("all")
    table(["Kind", "Faulty losses", "Caught", "At `quick` on 2 ranks", "By `classic` alone"], rows)
    return caught == total > 0


def causes():
    """How often a wrong value is given a likely cause, and how often that is the true one."""
    rows = defaultdict(lambda: [0, 0, 0])
    for name, (adapter, check) in FAULTS.items():
        for dtype, result in verdicts.numeric_failures(adapter) if check in NUMERIC else ():
            cause = verdicts.named_cause(result)
            is_true = bool(cause) and verdicts.is_true(name, cause)
            if cause and not is_true:
                print(f"false cause: {name}, {result.case}: {cause}", flush=True)
            for row in (rows["all"], rows[dtype]):
                row[:] = row[0] + 1, row[1] + bool(cause), row[2] + is_true
    table(["dtype", "Wrong results", "With a cause", "With the true cause"], rows)
    return all(true >= 0.95 * named > 0 for _, named, true in (rows["all"], rows["bf16"]))


def severity():
    """That a wrong number on valid input is graded ``wrong``, also beneath a 16-bit softmax."""
    rows, unexpected = {"as written": Counter(), "with a 16-bit softmax beneath": Counter()}, []
    for name, (adapter, check) in FAULTS.items():
        if check not in NUMERIC or ONLY_WITH[name]:
            continue
        for counts, each in zip(rows.values(), (adapter, verdicts.with_a_narrow_softmax(name)), strict=True):
            if each is not None:
                counts[found := verdicts.gravest(each)] += 1
                unexpected += [name] * (found != NOT_WRONG.get(name, "wrong"))
                print(f"{name}: {found}{' (UNEXPECTED)' * (name in unexpected)}", flush=True)
    table(
        ["Faulty losses", *SEVERITIES], {title: [counts[word] for word in SEVERITIES] for title, counts in rows.items()}
    )
    return not unexpected


def steps():
    """Every faulty training step of the corpus fails, and every correct one passes on 10 seeds."""

    def trainers(*modules):
        return [each for module in modules for each in vars(module).values() if isinstance(each, conformance.Trainer)]

    faulty = trainers(blind_faults, faulty_updates)  # the others are tests
    caught = [each for each in faulty if first_failure(each, None, "quick", worlds=(2, 4))]
    print(f"{len(caught)} of {len(faulty)} faulty steps are caught", flush=True)
    strides = {correct_steps: 1, blind_correct: 1, correct_updates: 3, updates: 3, pipelines: 5}
    rows = {}
    for module, stride in strides.items():
        correct = [each for each in trainers(module) if each.name not in SHOWN and each.runs_at(2)]
        results = (result for each in correct for result in over_seeds(each, range(10), stride))
        rows[f"`{module.__name__}`"] = row = [len(correct), *verdicts_of(results)]
        print(module.__name__, row, flush=True)
    return without_alarms(["Corpus", "Correct steps"], rows) and len(caught) == len(faulty) > 0


def blind():
    rows, missed = {}, set()
    for title, losses in ROUNDS.items():
        found = {name: telling_failure(adapter, BASES[title].values()) for name, adapter in losses.items()}
        missed |= {name for name, result in found.items() if result is None}
        rows[title] = [len(found), sum(map(bool, found.values()))]
    table(["Round", "Faulty losses", "Caught today"], rows)
    table(["Missed", "Why"], {f"`{name}`": [ALLOWED.get(name, "UNEXPLAINED")] for name in sorted(missed)})
    return bool(rows) and missed == set(ALLOWED)


def mutation():
    made = mutants()
    quick = [name for name, adapter in made.items() if not first_failure(adapter, None, "quick", worlds=(2,))]
    survivors = [name for name in quick if not first_failure(made[name], None, "standard", worlds=(2, 4))]
    print(f"{len(made)} mutants: {len(made) - len(quick)} caught at quick, {len(made) - len(survivors)} at standard")
    table(["Survivor", "Why"], {f"`{name}`": [EXPLAINED.get(name, "UNEXPLAINED")] for name in survivors})
    return set(survivors) == set(EXPLAINED)


def families():
    """That the table needs more than its plainest cases, and that no section of it is dead."""
    sections = {name.lower(): getattr(table_of_cases, name) for name in SECTIONS}
    rows = {}
    for section, entries in sections.items():
        names = {entry.problem.name for entry in entries}
        sample = (name for name, (adapter, _) in FAULTS.items() if adapter.layout == "vocab")

        def caught(name, names):
            return first_failure(FAULTS[name][0], None, "standard", worlds=(2,), wanted=lambda case: case.name in names)

        rows[section] = [
            next((name for name in sample if not caught(name, {"unit_scale"}) and caught(name, names)), "NONE")
        ]
    table(["Section", "A fault that it catches and `unit_scale` does not"], rows)
    return ["NONE"] not in rows.values()


def alarms():
    rows = {}
    for adapter in CORRECT:
        seeds = SEEDS if adapter.operation == "cross_entropy" and adapter.layout != "batch" else 20
        rows[f"`{adapter.name}`"] = [seeds, *verdicts_of(over_seeds(adapter, range(seeds)))]
    return without_alarms(["Correct loss", "Seeds"], rows)


def alarms_at_standard():
    rows = {f"`{each.name}`": verdicts_of(conformance.check(each, level="standard").results) for each in CORRECT}
    return without_alarms(["Correct loss"], rows)


def verdicts_of(results):
    counts, share = Counter(), 0
    for result in results:
        counts[result.status] += 1
        share = max(share, result.share or 0)
        if result.status == "failed":
            print(f"FALSE ALARM: {result}", flush=True)
    return [counts["passed"], counts["failed"], f"{share:.2f}"]


def without_alarms(header, rows):
    table([*header, "Passed", "False alarms", "Largest error over the tolerance"], rows)
    return bool(rows) and all(passed and not failed for *_, passed, failed, _ in rows.values())


def table(header, rows):
    for cells in (header, ["---"] * len(header), *([name, *row] for name, row in rows.items())):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parts = {
        "faults": faults,
        "causes": causes,
        "severities": severity,
        "blind": blind,
        "steps": steps,
        "mutants": mutation,
        "families": families,
        "alarms": alarms,
    }
    parts["standard"] = alarms_at_standard
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    held = True
    for part in sys.argv[1:] or parts:
        began = time.monotonic()
        held &= parts[part]()
        print(f"({part}: {time.monotonic() - began:.0f} s)\n", flush=True)
    sys.exit(0 if held else 1)
