"""``conformance.check``, and the loop over implementations and cases that the command shares with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from conformance.declaration import Adapter
from conformance.errors import UsageError
from conformance.report.model import CaseRun, Report
from conformance.settings import DEFAULT_TIMEOUT, Settings, parse_world_sizes

if TYPE_CHECKING:
    from conformance.baseline.document import Baseline
    from conformance.cases.case import Case
    from conformance.loading import Implementation
    from conformance.runner.pool import Host

Subject = str | os.PathLike[str] | Adapter
Work = list[tuple["Implementation", list["Case"]]]


def check(
    *implementations: Subject | Iterable[Subject],
    level: str = "standard",
    world_sizes: str | int | Iterable[int] | None = None,
    backend: str = "auto",
    k: str | None = None,
    exit_first: bool = False,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    logits: str | os.PathLike[str] | None = None,
    strict: bool = False,
    device: str = "auto",
    require_gpus: int = 0,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
) -> Report:
    """Check adapters, given as objects or as the command names them; with none, the losses in ``impls``.

    The keywords are the flags of ``conformance check``. A failed check is in the report, whose ``ok`` is
    then false; ``UsageError`` is raised only if the run cannot start.
    """
    settings = Settings(
        level=level,
        world_sizes=parse_world_sizes(world_sizes),
        backend=backend,
        select=k,
        exit_first=exit_first,
        seed=seed,
        timeout=timeout,
        logits=None if logits is None else os.fspath(logits),
        strict=strict,
        device=device,
        require_gpus=require_gpus,
        baseline=None if baseline is None else os.fspath(baseline),
        update_baseline=update_baseline,
    )
    subjects: list[Subject] = []
    for each in implementations:
        subjects += each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
    if implementations and not subjects:
        raise UsageError("the list of implementations is empty")
    report = Report()
    execute(prepare(subjects, settings, report.problems), settings, report)
    return report


def prepare(
    subjects: Sequence[Subject], settings: Settings, problems: list[str] | None = None, local: bool = True
) -> Work:
    """Each implementation with its cases. Everything that can be refused without ranks is refused here."""
    from conformance.runner import zygote

    baseline = read_baseline(settings)
    if local:
        zygote.get()  # so that its import of torch runs beside ours

    from conformance import loading
    from conformance.baseline import gate
    from conformance.cases.plan import plan
    from conformance.runner import placement

    if local:
        placement.check_available(settings)
    work = [(each, plan(each.adapter, settings)) for each in loading.resolve(subjects, problems)]
    if work and not any(cases for _, cases in work):
        raise UsageError(f"-k {settings.select!r} selects no case, so nothing would be checked")
    if baseline is not None:
        gate.check_patterns(baseline, [each for each, _ in work])
    # Of the default losses, -k may pick some. One that was named must be checked.
    return work if subjects else [(each, cases) for each, cases in work if cases]


def read_baseline(settings: Settings) -> Baseline | None:
    if settings.baseline is None:
        return None
    from conformance.baseline import document
    from conformance.report import files

    if settings.update_baseline:
        files.check_writable(settings.baseline)
    return document.read(settings.baseline, may_be_missing=settings.update_baseline)


def execute(
    work: Work,
    settings: Settings,
    report: Report,
    advance: Callable[[CaseRun], None] = lambda run: None,
    host: Host | None = None,
) -> None:
    """Run the cases into ``report``, which stays usable, and incomplete, if this is interrupted."""
    from conformance.baseline import document, gate
    from conformance.report import environment, shortfalls
    from conformance.runner.session import Runner

    report.environment = environment.describe(settings)
    report.environment["libraries"] = {each.name: each.version for each, _ in work if each.version}
    baseline = None if settings.update_baseline else read_baseline(settings)
    with Runner(settings, host) as runner:
        for implementation, cases in work:
            for case in cases:
                run = runner.run(implementation, case)
                report.runs.append(run if baseline is None else gate.apply(baseline, run))
                advance(report.runs[-1])
                if settings.exit_first and report.runs[-1].failed:
                    break
    if settings.update_baseline and (baseline := read_baseline(settings)):  # read now: it may have been edited since
        from conformance.baseline import update  # which alone needs tomlkit

        update.update(baseline, [each for each, _ in work], report, settings)
        baseline = document.read(baseline.path)
        report.runs = [gate.apply(baseline, run) for run in report.runs]
    report.problems += [problem for each, _ in work for problem in shortfalls.find(each.name, report, settings)]
    report.problems += shortfalls.unused_file([case for _, cases in work for case in cases], report, settings)
    report.complete = True
