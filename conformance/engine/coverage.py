"""The one rule for whether enough was checked. A run that checked nothing is not a pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.report import splits
from conformance.report.model import GIVEN_UP, JUDGED, CaseRun, Result, Results


@dataclass(frozen=True)
class Requirement:
    """What a run had to cover for one implementation."""

    name: str
    named: bool  # whether the user named it, so that it must be checked; -k may leave out a default one
    world_sizes: tuple[int, ...]  # the requested world sizes that the adapter declares
    features: tuple[str, ...]
    unusable: dict[str, str]  # declared features that no case can use, each with words for which cases lack it
    file_cases: tuple[str, ...]  # ids of the cases made from the --logits file
    checks: tuple[str, ...]  # those that must have been judged at least once
    empty_cases: tuple[str, ...]  # ids of the cases with no tokens, which say nothing of a loss's values
    reading: str | None = None  # what a plain function was taken to compute


@dataclass(frozen=True)
class Asked:
    """What a whole run had to cover."""

    subjects: tuple[Requirement, ...]
    world_sizes: tuple[int, ...]
    explicit_world_sizes: bool  # whether the user gave the world sizes, as opposed to the level's defaults
    level: str | None
    select: str | None
    logits: str | None
    left_out: tuple[str, ...] = ()  # what is known to be left out before any case runs


def conclude(report: Results, asked: Asked) -> None:
    """Mark the report complete. Add missing required coverage to its ``problems``, and other gaps to ``left_out``."""
    problems, left_out = [], [f"what -k {asked.select!r} does not select"] if asked.select else []
    for subject in asked.subjects:
        runs = [run for run in report.runs if run.implementation == subject.name]
        if (runs or subject.named) and not any(run.failed for run in runs):
            problems += [f"{subject.name}: {problem}" for problem in _missing(subject, runs, asked)]
        left_out += [f"{what} of {subject.name}" for what in _left_out(subject, runs, asked)] if runs else []
        report.readings += [subject.reading] if subject.reading else []
    if not report.runs and not problems and asked.subjects:
        problems.append("no case was selected, so nothing was checked")
    file_cases = {(subject.name, case) for subject in asked.subjects for case in subject.file_cases}
    on_file = [result for result in report.results if (result.implementation, result.case) in file_cases]
    if asked.logits is not None and not _judged(on_file) and not report.failures:
        problems.append(f"nothing was checked on {asked.logits}{_why(on_file, 'no selected case uses it')}")
    report.readings += splits.scopes(report.runs)
    report.problems += problems
    report.left_out += [*asked.left_out, *left_out]
    if asked.level == "quick":
        report.left_out.append("the cases beyond level quick")
    report.complete = True


def _missing(subject: Requirement, runs: list[CaseRun], asked: Asked) -> list[str]:
    """Return a message for each requirement that an implementation's runs, none of which failed, did not meet."""
    if not subject.world_sizes:
        sizes = ", ".join(map(str, asked.world_sizes))
        return [f"nothing was judged at a world size that was asked for ({sizes}): its world_sizes has none of them"]
    problems = [f"it declares {feature}, which {no_case} can use" for feature, no_case in subject.unusable.items()]
    # Count a result only if its group size or its total number of ranks is a requested, declared world size.
    counted = [r for run in runs for r in run.results if not {run.ranks, r.world_size}.isdisjoint(subject.world_sizes)]
    with_tokens = [result for result in counted if result.case not in subject.empty_cases]
    missing = [check for check in subject.checks if check not in _judged(with_tokens)]
    if missing:
        return [f"no {' or '.join(missing)} was judged{_why_not(counted, with_tokens)}", *problems]
    # The hangs or crashes that made the runner give up are in the baseline, or the run would have failed. The cases
    # skipped after them are not, so they count as missing.
    given_up = {r.message for run in runs for r in run.results if r.cause == GIVEN_UP and not r.newer}
    problems += [f"some cases were {why}" for why in sorted(given_up)]
    for world in subject.world_sizes:
        there = [result for run in runs if run.ranks == world for result in run.results]
        skipped = [result for result in there if result.status == "skipped"]
        if asked.explicit_world_sizes and skipped and not _judged(there):
            problems.append(f"world size {world} was asked for and did not run{_why(skipped)}")
    return problems


def _left_out(subject: Requirement, runs: list[CaseRun], asked: Asked) -> list[str]:
    """Return phrases for what went unchecked without failing the run: world sizes, skipped checks, unused features."""
    undeclared = [str(size) for size in asked.world_sizes if size not in subject.world_sizes]
    left_out = [f"the undeclared world size {', '.join(undeclared)}"] if undeclared else []
    results = [result for run in runs if _judged(run.results) for result in run.results]
    skipped = Counter(result.check for result in results if result.status == "skipped")
    left_out += [f"{check} in {count} case(s)" for check, count in skipped.items()]
    not_run = sum(all(result.status == "skipped" for result in run.results) for run in runs)
    left_out += [f"{not_run} skipped case(s)"] if not_run else []
    used = {feature for run in runs if _judged(run.results) for feature in run.features}
    unused = [feature for feature in subject.features if feature not in used and feature not in subject.unusable]
    return left_out + ([", ".join(unused)] if unused and asked.level and not asked.select else [])


def _judged(results: Sequence[Result]) -> set[str]:
    return {result.check for result in results if result.status in JUDGED}


def _why_not(counted: Sequence[Result], with_tokens: Sequence[Result]) -> str:
    if any(result.check == "completes" and result.status == "xfailed" for result in with_tokens):
        return ": the calls that would have been judged fail, as the baseline expects"
    if counted and not with_tokens:
        return ": the selected cases have no tokens"
    return _why(with_tokens, "no selected case has that check")


def _why(results: Sequence[Result], otherwise: str = "") -> str:
    """Return ": " and the commonest message of the results that were not judged, or ``otherwise`` if there is none."""
    reasons = Counter(result.message for result in results if result.status not in JUDGED)
    return f": {reasons.most_common(1)[0][0] if reasons else otherwise}"
