"""What was asked for and never judged. A run that checked nothing is not a pass."""

from collections import Counter
from collections.abc import Sequence

from conformance.cases.case import Case
from conformance.report.model import JUDGED, NOT_RUN, Report, Result
from conformance.settings import Settings


def find(name: str, report: Report, settings: Settings) -> list[str]:
    runs = [run for run in report.runs if run.implementation == name]
    results = [result for run in runs for result in run.results]
    if any(run.failed for run in runs):
        return []
    needed = {"loss"} if settings.replaying else {"loss", "gradient"}
    if missing := needed - _judged(results):
        return [f"{name}: no {' or '.join(sorted(missing, reverse=True))} was judged{_why(results)}"]
    # Those failures are in the baseline, or this would not be reached; the cases after them are not.
    problems = [
        f"{name}: some cases were {why}" for why in {r.message for r in results if r.message.startswith(NOT_RUN)}
    ]
    for world in settings.world_sizes or ():
        there = [result for run in runs if run.ranks == world for result in run.results]
        if not _judged(there) and any(result.status == "skipped" for result in there):
            skipped = [result for result in there if result.status == "skipped"]
            problems.append(f"{name}: world size {world} was asked for and did not run{_why(skipped)}")
    return problems


def unused_file(cases: Sequence[Case], report: Report, settings: Settings) -> list[str]:
    from_file = {case.id for case in cases if case.file}
    on_file = [result for result in report.results if result.case in from_file]
    if settings.logits is None or _judged(on_file) or report.failures:
        return []
    return [f"nothing was checked on {settings.logits}{_why(on_file) if on_file else ': no selected case uses it'}"]


def _judged(results: Sequence[Result]) -> set[str]:
    return {result.check for result in results if result.status in JUDGED}


def _why(results: Sequence[Result]) -> str:
    reasons = Counter(result.message for result in results if result.status not in JUDGED)
    return f": {reasons.most_common(1)[0][0]}" if reasons else ": no selected case has one"
