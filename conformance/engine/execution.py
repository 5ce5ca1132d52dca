"""Running a plan: have the ranks run each case, judge what they saw, and apply the baseline."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from conformance.core.settings import Settings
from conformance.engine import coverage, environment
from conformance.engine.baseline import document, gate, update
from conformance.engine.baseline.document import Baseline
from conformance.engine.examiner import Examiner
from conformance.engine.finding import Finding
from conformance.engine.observer import Observer
from conformance.engine.preparation import Plan
from conformance.engine.problems import BaseProblem, Undeclared, Unsupported
from conformance.engine.record import Record
from conformance.engine.subject import AnySubject
from conformance.ranks.processes.local import LocalHost
from conformance.ranks.processes.placement import HardwareMissing
from conformance.ranks.processes.pool import Host
from conformance.report import consensus
from conformance.report.model import GIVEN_UP, CaseRun, Result, Results


def run(
    plan: Plan, report: Results, advance: Callable[[CaseRun], None] | None = None, host: Host | None = None
) -> None:
    """Run the plan, adding results to ``report``, and call ``advance`` with each case's results.

    If this is interrupted, ``report`` keeps the results so far, and is not marked complete.
    """
    settings, subjects = plan.settings, {subject.name: subject for subject in plan.work}
    report.problems += plan.errors
    report.environment = environment.describe(settings, [subject.implementation for subject in plan.work])
    with Engine(settings, None if settings.update_baseline else plan.baseline, host) as engine:
        for subject, problems in plan.work.items():
            for case_run in engine.run_all(subject, problems):
                report.runs.append(case_run)
                if advance:
                    advance(case_run)
                if settings.exit_first and case_run.failed:
                    break
    report.problems += engine.errors
    report.runs = consensus.settle(report.runs)
    if settings.update_baseline and plan.baseline:
        path, checks = plan.baseline.path, plan.baseline.checks
        before = document.read(path, checks, may_be_missing=True)  # it may have been edited during the run
        update.update(before, list(plan.work), report, settings)
        after = document.read(path, checks)
        report.baseline_changes = update.changes(before, after)
        report.runs = [gate.apply(after, subjects[case_run.implementation], case_run) for case_run in report.runs]
    coverage.conclude(report, plan.asked)


class Engine:
    """Runs problems on ranks, judges them and applies the baseline. Leaving its ``with`` block ends the ranks."""

    def __init__(self, settings: Settings, baseline: Baseline | None = None, host: Host | None = None) -> None:
        self.settings, self._baseline = settings, baseline
        self._observer = Observer(host or LocalHost(settings), settings.timeout)
        self._examiners: dict[AnySubject, Examiner[Any, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        try:
            self._close_examiners(gently=error_type is None)
        finally:
            self._observer.close(gently=error_type is None)

    @property
    def errors(self) -> list[str]:
        """Messages about what went wrong outside any case, such as a failed teardown."""
        return self._observer.errors

    def start_over(self) -> None:
        """Forget earlier hangs and crashes, after too many of which an implementation's other cases are skipped."""
        self._observer.timeouts.clear()

    def run(self, subject: AnySubject, problem: BaseProblem, seed: int | None = None) -> CaseRun:
        return self._gated(subject, self._observe(subject, problem, self.settings.seed if seed is None else seed))

    def run_all(self, subject: AnySubject, problems: Iterable[BaseProblem]) -> Iterator[CaseRun]:
        """Yield the problems' results in order. On CPUs, a thread judges one case while the ranks run the next."""
        with ThreadPoolExecutor(1) as judging:
            pending: Future[CaseRun] | None = None
            for problem in problems:
                try:
                    judge = self._observe(subject, problem, self.settings.seed)
                finally:  # report the previous case even if this one is interrupted
                    if pending:
                        yield pending.result()
                pending = judging.submit(self._gated, subject, judge)
                if self.settings.exit_first or self._observer.holds_gpus:  # judging borrows the ranks' GPUs
                    yield pending.result()
                    pending = None
            if pending:
                yield pending.result()

    def _observe(self, subject: AnySubject, problem: BaseProblem, seed: int) -> Callable[[], CaseRun]:
        """Run the problem on the ranks, if it can run, and return a function that judges it."""
        if subject not in self._examiners:  # only the last one is kept, since it may hold large references
            self._close_examiners(gently=True)
            self._examiners = {subject: subject.examiner(self._observer, self.settings)}
        examiner, record = self._examiners[subject], Record(subject, problem, self.settings)
        try:
            case = subject.fit(problem)
            where = examiner.place(case)
        except Unsupported as reason:
            undeclared = reason.features if isinstance(reason, Undeclared) else ()
            return functools.partial(record.not_run, Finding("unsupported", str(reason)), undeclared)
        except HardwareMissing as reason:
            return functools.partial(record.not_run, Finding("skipped", str(reason)))
        given_up = self._observer.timeouts[subject.name].given_up(problem.grouping.world)
        if given_up:
            return functools.partial(record.not_run, Finding("skipped", given_up, GIVEN_UP))
        judge = examiner.observe(case, seed, where)
        return lambda: record.judged(case, judge(), where, examiner.phases)

    def _close_examiners(self, gently: bool) -> None:
        while self._examiners:
            self._examiners.popitem()[1].close(gently)

    def _gated(self, subject: AnySubject, judge: Callable[[], CaseRun]) -> CaseRun:
        """Return the results of ``judge()`` with any baseline applied, and failures outside ``--fail-on`` tolerated."""
        case_run = judge() if self._baseline is None else gate.apply(self._baseline, subject, judge())
        return replace(case_run, results=tuple(map(self._mark_if_tolerated, case_run.results)))

    def _mark_if_tolerated(self, result: Result) -> Result:
        gates = result.severity in self.settings.fail_on or result.cause == gate.USED_TO_RUN
        if result.status != "failed" or gates or self.settings.update_baseline:
            return result
        return replace(result, tolerated=True)
