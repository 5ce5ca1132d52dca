"""Plan, run, judge, then decide whether enough was checked: for the command, pytest and Python alike."""

import functools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from conformance import coverage, environment, planning
from conformance.baseline import document, gate
from conformance.baseline.document import Baseline
from conformance.calling.stage import ONCE, Step
from conformance.cases.case import Case
from conformance.cases.problem import Problem, Undeclared, Unsupported
from conformance.checks import CHECKS, checks_of
from conformance.errors import UsageError
from conformance.inferring import search
from conformance.judge.evidence import Evidence, plain_torch
from conformance.judge.finding import Finding
from conformance.loading import resolving
from conformance.loading.resolving import Implementation, Subject
from conformance.observing import Observer
from conformance.operations.base import Judging
from conformance.report import files
from conformance.report.model import GIVEN_UP, CaseRun, Result, Results
from conformance.runner import placement
from conformance.runner.local import LocalHost
from conformance.runner.observation import Outcome
from conformance.runner.placement import Missing, Placement
from conformance.runner.pool import Host
from conformance.settings import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    work: list[tuple[Implementation, list[Problem]]]
    named: bool = True  # whether the implementations were named, and are not the default ones
    baseline: Baseline | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def asked(self) -> coverage.Asked:
        settings = self.settings
        subjects = tuple(self._subject(implementation, problems) for implementation, problems in self.work)
        checks, level = (("loss",), None) if settings.replaying else (("loss", "gradient"), settings.level)
        insisted = settings.world_sizes is not None
        return coverage.Asked(subjects, settings.worlds, insisted, checks, level, settings.select, settings.logits)

    def _subject(self, implementation: Implementation, problems: list[Problem]) -> coverage.Subject:
        adapter, replaying = implementation.adapter, self.settings.replaying
        declared = [size for size in self.settings.worlds if replaying or size in (adapter.world_sizes or [size])]
        return coverage.Subject(
            implementation.name,
            self.named,
            tuple(declared),
            tuple(sorted(adapter.supports)),
            () if replaying else planning.unusable(adapter),
            f"{adapter.operation} in the {adapter.case_prefix} layout",
            tuple(str(problem.id) for problem in problems if problem.file),
            tuple(str(problem.id) for problem in problems if 0 in problem.tokens and not replaying),
        )


def resolve(
    subjects: Sequence[Subject], settings: Settings, problems: list[str] | None = None, local: bool = True
) -> list[Implementation]:
    """A plain function is tried until it is understood, which takes ranks of our own."""
    infer = functools.partial(search.as_implementation, settings=settings) if local else None
    return resolving.resolve(subjects, problems, settings.timeout, infer)


def plan(subjects: Sequence[Subject], settings: Settings, local: bool = True) -> Plan:
    """Everything that can be refused without ranks is refused here. Unless ``local``, a launcher has started them."""
    baseline, problems = _read_baseline(settings), list[str]()
    if local:
        placement.check_available(settings)
    implementations = resolve(subjects, settings, problems, local)
    if not local:
        _refuse_clashing_neighbours(implementations)
    work = [(each, planning.problems(each.adapter, settings)) for each in implementations]
    if work and not any(cases for _, cases in work):
        raise UsageError(f"-k {settings.select!r} selects no case, so nothing would be checked")
    if baseline is not None and implementations:
        gate.check_fit(baseline, implementations, settings.update_baseline)
    return Plan(settings, work, bool(subjects), baseline, problems)


def run(
    planned: Plan, report: Results, advance: Callable[[CaseRun], None] | None = None, host: Host | None = None
) -> None:
    """Run the plan into ``report``, which stays usable, and incomplete, if this is interrupted."""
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
    if settings.update_baseline and (baseline := _read_baseline(settings)):  # read now: it may have been edited since
        from conformance.baseline import update  # which alone needs tomlkit

        update.update(baseline, implementations, report, settings)
        updated = document.read(baseline.path, CHECKS)
        report.baseline_changes = update.changes(baseline, updated)
        report.runs = [gate.apply(updated, each) for each in report.runs]
    coverage.conclude(report, planned.asked)


class Engine:
    """Takes a problem, and gives its results."""

    def __init__(self, settings: Settings, baseline: Baseline | None = None, host: Host | None = None) -> None:
        self.settings, self._baseline = settings, baseline
        self._host = host or LocalHost(settings)
        self._observer = Observer(self._host, settings.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._observer.close(gently=error_type is None)

    @property
    def problems(self) -> list[str]:
        """What went wrong outside any case."""
        return self._observer.problems

    def start_over(self, new_ranks: bool = False) -> None:
        """Try again even an implementation that was given up on."""
        self._observer.timeouts.clear()
        if new_ranks:
            self._observer.close()

    def run(self, implementation: Implementation, problem: Problem, seed: int | None = None) -> CaseRun:
        return self._gated(self._observe(implementation, problem, self.settings.seed if seed is None else seed))

    def run_all(self, implementation: Implementation, problems: Iterable[Problem]) -> Iterator[CaseRun]:
        """In order. The CPU judges one case while the ranks take the next."""
        with ThreadPoolExecutor(1) as judge:
            earlier: list[Future[CaseRun]] = []
            for problem in problems:
                try:
                    observed = self._observe(implementation, problem, self.settings.seed)
                finally:  # an interrupted run still reports it
                    yield from (each.result() for each in earlier)
                earlier = [judge.submit(self._gated, observed)]
                if self.settings.exit_first or self._observer.holds_gpus:  # which the judge borrows from the ranks
                    yield earlier.pop().result()
            yield from (each.result() for each in earlier)

    def _gated(self, judge: Callable[[], CaseRun]) -> CaseRun:
        return judge() if self._baseline is None else gate.apply(self._baseline, judge())

    def _observe(self, implementation: Implementation, problem: Problem, seed: int) -> Callable[[], CaseRun]:
        """Have the ranks take the case's steps; what is returned judges them."""
        adapter = implementation.adapter
        checks = checks_of(problem, adapter)
        record = _Record(implementation, problem, self._replay_command(implementation, problem))
        try:
            case = planning.fit(problem, adapter)
            steps = [ONCE, *(step for check in checks for step in check.steps(case))]
            where = self._host.place(
                problem.grouping.world, adapter.devices, any(s.asserts and not s.apart for s in steps)
            )
            steps = [step for step in steps if not step.asserts or not where.gpus or self._host.is_local]
            _check_size(implementation, case, where)
        except Unsupported as reason:
            undeclared = reason.features if isinstance(reason, Undeclared) else ()
            return functools.partial(record.not_run, Finding("unsupported", str(reason)), undeclared)
        except Missing as reason:
            return functools.partial(record.not_run, Finding("skipped", str(reason)))
        if given_up := self._observer.timeouts[implementation.name].given_up(problem.grouping.world):
            return functools.partial(record.not_run, Finding("skipped", given_up, GIVEN_UP))
        outcomes = self._observer.observe(implementation, case, steps, seed, where)
        return functools.partial(self._judge, record, case, outcomes, seed, where)

    def _judge(
        self, record: "_Record", case: Case, outcomes: dict[Step, Outcome], seed: int, where: Placement
    ) -> CaseRun:
        implementation = record.implementation
        checks = checks_of(record.problem, implementation.adapter)
        with self._observer.device(where) as device, plain_torch():
            evidence = Evidence(case, outcomes, seed, Judging(self.settings.strict or implementation.strict, device))
            findings = {check.name: check.judge(evidence) for check in checks}
        if (ending := findings["completes"]) is not None and ending.status == "unsupported":
            # A refusal excuses what did not run. A wrong answer given before it still stands.
            findings = {name: each if each and each.status == "failed" else ending for name, each in findings.items()}
        made = {name: each for name, each in findings.items() if each}
        return record.judged(case, made, where, list(outcomes.values()), outcomes[ONCE])

    def _replay_command(self, implementation: Implementation, problem: Problem) -> str:
        settings, words = self.settings, ["conformance", "replay", implementation.spec, str(problem.id)]
        words += ["--seed", str(settings.seed)] if settings.seed else []
        words += ["--change", settings.change] if settings.change else []
        return shlex.join(words + settings.replay_flags(with_logits=problem.file is not None))


@dataclass(frozen=True)
class _Record:
    """Turns findings into a report's entry."""

    implementation: Implementation
    problem: Problem
    replay: str

    def not_run(self, why: Finding, undeclared: tuple[str, ...] = ()) -> CaseRun:
        findings = {check.name: why for check in checks_of(self.problem, self.implementation.adapter)}
        return self._entry(self.problem, findings, None, collectives=None, notes=(), undeclared=undeclared)

    def judged(
        self, case: Case, findings: dict[str, Finding], where: Placement, outcomes: list[Outcome], plain: Outcome
    ) -> CaseRun:
        adapter, traffic = self.implementation.adapter, plain.traffic
        notes = sorted({note for outcome in outcomes for seen in outcome.observations.values() for note in seen.notes})
        notes += [*case.notes, *self.implementation.notes]
        notes += filter(None, [adapter.note, *(finding.note for finding in findings.values())])
        return self._entry(
            case.problem,
            findings,
            where,
            collectives={"count": traffic.counts, "bytes": traffic.bytes} if plain.finished else None,
            notes=tuple(notes),
            host_syncs=next((f.host_syncs for f in findings.values() if f.host_syncs is not None), None),
            features=tuple(sorted(planning.features(case.problem, adapter))),
        )

    def _entry(
        self, problem: Problem, findings: dict[str, Finding], where: Placement | None, **rest: object
    ) -> CaseRun:
        name, grouping = self.implementation.name, problem.grouping
        backend, device = (where.backend, where.device_type) if where else (None, None)
        results = tuple(
            Result(
                *(name, str(problem.id), grouping.size, check, found.status, found.message, backend, device),
                *(found.cause, found.share, found.worst, max(problem.edition, CHECKS[check].edition, found.edition)),
            )
            for check, found in findings.items()
        )
        described = (str(problem.id), grouping.world, problem.dtype, problem.scale, problem.traits, self.replay)
        return CaseRun(name, *described, results=results, **rest)  # type: ignore[arg-type]


def _check_size(implementation: Implementation, case: Case, where: Placement) -> None:
    """Raises ``Missing`` if a case that is made to be large is too large here."""
    if case.problem.copies == 1:
        return
    placement.check_memory(case.problem.copies * case.partition.count * max(case.partition.class_sizes), where)
    if implementation.is_interpreted(on_cpu=not where.gpus):
        raise Missing("it is too large for Triton's interpreter")


def _read_baseline(settings: Settings) -> Baseline | None:
    if settings.baseline is None:
        return None
    if settings.update_baseline:
        files.check_writable(settings.baseline)
    return document.read(settings.baseline, CHECKS, may_be_missing=settings.update_baseline)


def _refuse_clashing_neighbours(implementations: list[Implementation]) -> None:
    homes: dict[str, str] = {}
    for root in dict.fromkeys(filter(None, (each.reference.root for each in implementations))):
        for entry in os.listdir(root):
            is_module = entry.endswith(".py") or os.path.exists(os.path.join(root, entry, "__init__.py"))
            if is_module and homes.setdefault(entry, root) != root:
                raise UsageError(
                    f"{homes[entry]} and {root} both have {entry}, and a launcher's ranks can import only one"
                )
