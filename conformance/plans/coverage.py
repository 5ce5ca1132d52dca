"""The one rule for whether enough was checked. A run that checked nothing is not a pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.report.model import GIVEN_UP, JUDGED, CaseRun, Result, Results


@dataclass(frozen=True)
class Requirement:
    """What was asked of one implementation."""

    name: str
    named: bool  # and so must be checked; of the default ones, a selection may pick some
    world_sizes: tuple[int, ...]  # those asked for that it declares
    features: tuple[str, ...]
    meaningless: tuple[str, ...]  # features that no case has for its kind
    kind: str
    file_cases: tuple[str, ...]
    empty_cases: tuple[str, ...]  # which have no token, and so say nothing of a loss's values


@dataclass(frozen=True)
class Asked:
    subjects: tuple[Requirement, ...]
    world_sizes: tuple[int, ...]
    insisted: bool  # whether those were given, and not the level's own
    checks: tuple[str, ...]  # that must have been judged
    level: str | None
    select: str | None
    logits: str | None


def conclude(report: Results, asked: Asked) -> None:
    """Add to the report what was asked for and never judged, and what was left out on purpose."""
    problems, left_out = [], [f"what -k {asked.select!r} does not select"] if asked.select else []
    for subject in asked.subjects:
        runs = [run for run in report.runs if run.implementation == subject.name]
        if (runs or subject.named) and not any(run.failed for run in runs):
            problems += [f"{subject.name}: {problem}" for problem in _missing(subject, runs, asked)]
        left_out += [f"{what} of {subject.name}" for what in _left_out(subject, runs, asked)] if runs else []
    if not report.runs and not problems and asked.subjects:
        problems.append("no case was selected, so nothing was checked")
    on_file = [
        r for s in asked.subjects for r in report.results if r.implementation == s.name and r.case in s.file_cases
    ]
    if asked.logits is not None and not _judged(on_file) and not report.failures:
        problems.append(f"nothing was checked on {asked.logits}{_why(on_file, 'no selected case uses it')}")
    report.problems += problems
    report.left_out += left_out + (["the cases beyond level quick"] if asked.level == "quick" else [])
    report.complete = True


def _missing(subject: Requirement, runs: list[CaseRun], asked: Asked) -> list[str]:
    if not subject.world_sizes:
        sizes = ", ".join(map(str, asked.world_sizes))
        return [f"nothing was judged at a world size that was asked for ({sizes}): its world_sizes has none of them"]
    problems = []
    if subject.meaningless:
        problems.append(f"it declares {', '.join(subject.meaningless)}, which no case of {subject.kind} can use")
    # A subgroup of a world that it does not declare is not what was asked for.
    counted = [r for run in runs for r in run.results if not {run.ranks, r.world_size}.isdisjoint(subject.world_sizes)]
    telling = [result for result in counted if result.case not in subject.empty_cases]
    if missing := [check for check in asked.checks if check not in _judged(telling)]:
        return [f"no {' or '.join(missing)} was judged{_why_not(counted, telling)}", *problems]
    # Those failures are in the baseline, or this would not be reached; the cases after them are not.
    given_up = {r.message for run in runs for r in run.results if r.cause == GIVEN_UP and not r.newer}
    problems += [f"some cases were {why}" for why in sorted(given_up)]
    for world in subject.world_sizes if asked.insisted else ():
        there = [result for run in runs if run.ranks == world for result in run.results]
        if not _judged(there) and (skipped := [result for result in there if result.status == "skipped"]):
            problems.append(f"world size {world} was asked for and did not run{_why(skipped)}")
    return problems


def _left_out(subject: Requirement, runs: list[CaseRun], asked: Asked) -> list[str]:
    undeclared = [str(size) for size in asked.world_sizes if size not in subject.world_sizes]
    left_out = [f"the undeclared world size {', '.join(undeclared)}"] if undeclared else []
    results = [result for run in runs if _judged(run.results) for result in run.results]
    skipped = Counter(result.check for result in results if result.status == "skipped")
    left_out += [f"{check} in {count} case(s)" for check, count in skipped.items()]
    used = {feature for run in runs if _judged(run.results) for feature in run.features}
    unused = [feature for feature in subject.features if feature not in used and feature not in subject.meaningless]
    return left_out + ([", ".join(unused)] if unused and asked.level and not asked.select else [])


def _judged(results: Sequence[Result]) -> set[str]:
    return {result.check for result in results if result.status in JUDGED}


def _why_not(counted: Sequence[Result], telling: Sequence[Result]) -> str:
    if any(result.check == "completes" and result.status == "xfailed" for result in telling):
        return ": the calls that would have given one fail, as the baseline expects"
    return _why(telling, "the selected cases have no tokens" if counted and not telling else "no selected case has one")


def _why(results: Sequence[Result], otherwise: str = "") -> str:
    reasons = Counter(result.message for result in results if result.status not in JUDGED)
    return f": {reasons.most_common(1)[0][0] if reasons else otherwise}"
