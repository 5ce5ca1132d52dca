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
    from conformance.cases.case import Case
    from conformance.loading import Implementation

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
    )
    subjects: list[Subject] = []
    for each in implementations:
        subjects += each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
    if implementations and not subjects:
        raise UsageError("the list of implementations is empty")
    report = Report()
    execute(prepare(subjects, settings, report.problems), settings, report)
    return report


def prepare(subjects: Sequence[Subject], settings: Settings, problems: list[str] | None = None) -> Work:
    """Each implementation with its cases. Everything that can be refused without ranks is refused here."""
    from conformance.runner import zygote

    zygote.get()  # so that its import of torch runs beside ours

    from conformance import loading
    from conformance.cases.plan import plan
    from conformance.runner import placement

    placement.check_available(settings)
    work = [(each, plan(each.adapter, settings)) for each in loading.resolve(subjects, problems)]
    if work and not any(cases for _, cases in work):
        raise UsageError(f"-k {settings.select!r} selects no case, so nothing would be checked")
    # Of the default losses, -k may pick some. One that was named must be checked.
    return work if subjects else [(each, cases) for each, cases in work if cases]


def execute(
    work: Work, settings: Settings, report: Report, advance: Callable[[CaseRun], None] = lambda run: None
) -> None:
    """Run the cases into ``report``, which stays usable, and incomplete, if this is interrupted."""
    from conformance.report import environment, shortfalls
    from conformance.runner.session import Runner

    report.environment = environment.describe(settings)
    report.environment["libraries"] = {each.name: each.version for each, _ in work if each.version}
    with Runner(settings) as runner:
        for implementation, cases in work:
            for case in cases:
                run = runner.run(implementation, case)
                report.runs.append(run)
                advance(run)
                if settings.exit_first and run.failed:
                    break
            report.problems += shortfalls.find(implementation.name, report, settings)
    report.problems += shortfalls.unused_file([case for _, cases in work for case in cases], report, settings)
    report.complete = True
