"""Running a plan: have the ranks run each case, judge what they saw, and apply the baseline."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from conformance.core.settings import Settings
from conformance.engine import coverage, environment
from conformance.engine.baseline import document, gate
from conformance.engine.baseline.document import Baseline
from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.engine.preparation import Plan, read_baseline
from conformance.engine.record import Record
from conformance.losses import planning
from conformance.losses.calls import shielding
from conformance.losses.calls.caller import ONCE, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Problem, Undeclared, Unsupported
from conformance.losses.checks import CHECKS, checks_of
from conformance.losses.judge.evidence import Evidence, plain_torch
from conformance.losses.operations.base import Judging
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes import placement
from conformance.ranks.processes.local import LocalHost
from conformance.ranks.processes.placement import HardwareMissing, Placement
from conformance.ranks.processes.pool import Host
from conformance.report import consensus
from conformance.report.model import GIVEN_UP, CaseRun, Result, Results
from conformance.training.examiner import Examiner

Outcomes = dict[Scenario, Outcome]
_GRAVE = ("wrong", "refuses")
_FOLLOWS = "this only follows from overwriting an input: given copies of its inputs, the loss passes"
_HIDDEN = "this shows when the loss is given copies of the inputs that it overwrites"


def run(
    planned: Plan, report: Results, advance: Callable[[CaseRun], None] | None = None, host: Host | None = None
) -> None:
    """Run the plan, adding results to ``report``, and call ``advance`` with each case's run.

    If this is interrupted, ``report`` keeps the results so far, and is not marked complete.
    """
    settings, implementations = planned.settings, [each for each, _ in planned.work]
    report.problems += planned.problems
    report.environment = environment.describe(settings)
    report.environment["libraries"] = {each.name: each.version for each in implementations if each.version}
    with Engine(settings, None if settings.update_baseline else planned.baseline, host) as engine:
        for implementation, problems in planned.work:
            for each in engine.run_all(implementation, problems):
                report.runs.append(each)
                if advance:
                    advance(each)
                if settings.exit_first and each.failed:
                    break
    report.problems += engine.problems
    report.runs = consensus.settle(report.runs)
    if settings.update_baseline and (baseline := read_baseline(settings)):  # read now: it may have been edited since
        from conformance.engine.baseline import update  # imported late: only this module needs tomlkit

        update.update(baseline, implementations, report, settings)
        updated = document.read(baseline.path, CHECKS)
        report.baseline_changes = update.changes(baseline, updated)
        report.runs = [gate.apply(updated, each) for each in report.runs]
    coverage.conclude(report, planned.asked)


class Engine:
    """Runs problems on ranks, judges them and applies the baseline. Leaving its ``with`` block closes the ranks."""

    def __init__(self, settings: Settings, baseline: Baseline | None = None, host: Host | None = None) -> None:
        self.settings, self._baseline = settings, baseline
        self._host = host or LocalHost(settings)
        self._observer = Observer(self._host, settings.timeout)
        self._examiner = Examiner(self._observer, self._host, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._observer.close(gently=error_type is None)

    @property
    def problems(self) -> list[str]:
        """Messages about what went wrong outside any case, such as a failed teardown."""
        return self._observer.problems

    def start_over(self, new_ranks: bool = False) -> None:
        """Forget earlier hangs and crashes, so that no implementation is given up on. ``new_ranks`` closes the pool."""
        self._observer.timeouts.clear()
        if new_ranks:
            self._observer.close()

    def run(self, implementation: Implementation, problem: Problem, seed: int | None = None) -> CaseRun:
        return self._gated(self._observe(implementation, problem, self.settings.seed if seed is None else seed))

    def run_all(self, implementation: Implementation, problems: Iterable[Problem]) -> Iterator[CaseRun]:
        """Yield the problems' runs in order. On CPUs, a thread judges one case while the ranks run the next."""
        with ThreadPoolExecutor(1) as judge:
            earlier: list[Future[CaseRun]] = []
            for problem in problems:
                try:
                    observed = self._observe(implementation, problem, self.settings.seed)
                finally:  # report the previous case even if this one is interrupted
                    yield from (each.result() for each in earlier)
                earlier = [judge.submit(self._gated, observed)]
                if self.settings.exit_first or self._observer.holds_gpus:  # judging borrows the ranks' GPUs
                    yield earlier.pop().result()
            yield from (each.result() for each in earlier)

    def _gated(self, judge: Callable[[], CaseRun]) -> CaseRun:
        """Return the results of ``judge()`` with any baseline applied, and failures outside ``fail_on`` tolerated."""
        run = judge() if self._baseline is None else gate.apply(self._baseline, judge())

        def is_tolerated(result: Result) -> bool:  # a check that has silently stopped running never is
            gates = result.severity in self.settings.fail_on or result.cause == gate.USED_TO_RUN
            return result.status == "failed" and not gates and not self.settings.update_baseline

        return replace(run, results=tuple(replace(r, tolerated=True) if is_tolerated(r) else r for r in run.results))

    def _observe(self, implementation: Implementation, problem: Problem, seed: int) -> Callable[[], CaseRun]:
        """Run the case's scenarios on the ranks, if it can run, and return a function that judges it."""
        adapter = implementation.adapter
        checks = [] if problem.step else checks_of(problem, adapter)
        record = Record(implementation, problem, self._replay_command(implementation, problem))
        try:
            case = planning.fit(problem, adapter)
            scenarios = [ONCE, *(scenario for check in checks for scenario in check.scenarios(case))]
            where = self._host.place(
                problem.grouping.world, adapter.devices, any(s.asserts and not s.isolated for s in scenarios)
            )
            scenarios = [
                scenario for scenario in scenarios if not scenario.asserts or not where.gpus or self._host.is_local
            ]
            _check_size(implementation, case, where)
        except Unsupported as reason:
            undeclared = reason.features if isinstance(reason, Undeclared) else ()
            return functools.partial(record.not_run, Finding("unsupported", str(reason)), undeclared)
        except HardwareMissing as reason:
            return functools.partial(record.not_run, Finding("skipped", str(reason)))
        if given_up := self._observer.timeouts[implementation.name].given_up(problem.grouping.world):
            return functools.partial(record.not_run, Finding("skipped", given_up, GIVEN_UP))
        if problem.step:
            upcoming = functools.partial(self._cases_beside, implementation, problem)
            found = self._examiner.examine(implementation, case, seed, where, upcoming)
            plain = next(iter(found.outcomes), None)
            return functools.partial(
                record.judged, case, found.findings, where, found.outcomes, plain, found.parameters
            )
        outcomes = self._observer.observe(implementation, case, scenarios, seed, where)
        on_copies = None
        if shielding.could_tell(case, outcomes.values()) and (self._observer.has_ranks or self._host.can_restart()):
            observe = functools.partial(self._observer.observe, implementation, case, seed=seed, where=where)
            on_copies = shielding.rerun(case, scenarios, outcomes, observe)
        return functools.partial(self._judge, record, case, outcomes, on_copies, seed, where)

    def _cases_beside(self, implementation: Implementation, problem: Problem) -> Iterator[Case]:
        """Yield the cases that this run has for the implementation on as many ranks as ``problem``."""
        settings = replace(self.settings, world_sizes=(problem.grouping.world,))
        for each in () if settings.replaying else planning.problems(implementation.adapter, settings):
            with contextlib.suppress(Unsupported):
                yield planning.fit(each, implementation.adapter)

    def _judge(
        self, record: Record, case: Case, outcomes: Outcomes, on_copies: Outcomes | None, seed: int, where: Placement
    ) -> CaseRun:
        """Apply every check to a case's ``outcomes``, and return the case's entry for the report.

        ``on_copies`` has the outcomes of any rerun on copies of the inputs that the loss overwrites.
        """
        implementation = record.implementation
        checks = checks_of(record.problem, implementation.adapter)
        with self._observer.device(where) as device, plain_torch():
            evidence = Evidence(case, outcomes, seed, Judging(self.settings.strict or implementation.strict, device))
            findings = {check.name: check.judge(evidence) for check in checks}
            if on_copies:
                shielded = evidence.with_outcomes(on_copies)
                findings = {check.name: _regraded(findings[check.name], check.judge(shielded)) for check in checks}
        if (ending := findings["completes"]) is not None and ending.status == "unsupported":
            # If every rank refused an exotic input, all checks are unsupported, except those that had already failed.
            findings = {name: each if each and each.status == "failed" else ending for name, each in findings.items()}
        made = {name: each for name, each in findings.items() if each}
        return record.judged(case, made, where, list(outcomes.values()), outcomes[ONCE])

    def _replay_command(self, implementation: Implementation, problem: Problem) -> str:
        settings, words = self.settings, ["conformance", "replay", implementation.spec, str(problem.id)]
        words += ["--seed", str(settings.seed)] if settings.seed else []
        words += ["--change", settings.change] if settings.change else []
        return shlex.join(words + settings.replay_flags(with_logits=problem.file is not None))


def _regraded(found: Finding | None, on_copies: Finding | None) -> Finding | None:
    """Return a check's finding in the light of its finding ``on_copies`` of the overwritten inputs.

    A grave failure that vanishes there is only a side effect. A wrong value that shows only there was hidden by one.
    """
    if on_copies is None:
        return found
    is_wrong_on_copies = on_copies.status == "failed" and on_copies.severity == "wrong"
    if found is None:
        return replace(on_copies.with_line(_HIDDEN), edition=4) if is_wrong_on_copies else None
    if found.status != "failed":
        return found
    if is_wrong_on_copies and found.severity != "wrong":
        return on_copies.with_line(_HIDDEN)
    if on_copies.status == "passed" and found.severity in _GRAVE:
        return replace(found.with_line(_FOLLOWS), severity="side_effect")
    return found


def _check_size(implementation: Implementation, case: Case, where: Placement) -> None:
    """Raise ``HardwareMissing`` if a large case is too large for the memory or Triton's interpreter."""
    if implementation.is_interpreted(not where.gpus) and case.problem.edition > 2 and case.partition.count > 2**11:
        raise HardwareMissing("the case is too large for Triton's interpreter")
    if case.problem.copies == 1:
        return
    placement.check_memory(case.problem.copies * case.partition.count * max(case.partition.class_sizes), where)
    if implementation.is_interpreted(on_cpu=not where.gpus):
        raise HardwareMissing("the case is too large for Triton's interpreter")
