"""The ``check`` and ``replay`` subcommands. They import torch only after their arguments are validated."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from conformance.cli.exit_codes import exit_code
from conformance.core import severities
from conformance.core.errors import UsageError
from conformance.core.ids import CaseId
from conformance.core.settings import Settings, parse_world_sizes
from conformance.ranks.processes import zygote
from conformance.report import files, outputs, summary, terminal
from conformance.report.report import FORMS, Report

if TYPE_CHECKING:
    from conformance.engine.loading.resolving import Implementation
    from conformance.engine.preparation import Plan
    from conformance.engine.replay.shrink import Failure
    from conformance.losses.cases.problem import Problem
    from conformance.ranks.processes.pool import Host

INTERRUPTED = "the run was interrupted"


def check(arguments: Namespace) -> int:
    """Run ``conformance check``, and return its exit code."""

    def settings() -> Settings:
        return replace(
            shared_settings(arguments),
            level=arguments.level,
            world_sizes=parse_world_sizes(arguments.world_sizes),
            select=arguments.k,
            exit_first=arguments.exitfirst,
            baseline=arguments.baseline,
            update_baseline=arguments.update_baseline,
        )

    def plan(settings: Settings, local: bool) -> Plan:
        from conformance.engine import preparation

        return preparation.plan(arguments.implementations, settings, local)

    return _run_and_report(arguments, settings, plan)


def replay(arguments: Namespace) -> int:
    """Run ``conformance replay``: one case, then any shrinking, script or test. Return the exit code."""
    reproducing, originals = arguments.shrink or arguments.script or arguments.test, list["Problem"]()

    def settings() -> Settings:
        from conformance.engine.replay import changes

        if arguments.script:
            outputs.check(arguments.script, outputs.SCRIPT)
        if arguments.test:
            if not arguments.test.endswith(".py"):
                raise UsageError(f"pytest would not run {arguments.test}: give the test a name such as test_bug.py")
            outputs.check(arguments.test, outputs.TEST)
        shared, ranks = shared_settings(arguments), changes.parse(arguments.change).get("grouping")
        grouping = CaseId.parse(arguments.case).grouping
        return replace(
            shared,
            world_sizes=((grouping.read(str(ranks)) or grouping).world,),
            replaying=True,
            change=arguments.change,
        )

    def plan(settings: Settings, local: bool) -> Plan:
        from conformance.engine import preparation
        from conformance.engine.replay import changes
        from conformance.losses import planning

        named = preparation.resolve([arguments.implementation], settings, local=local)
        chosen = [each for each in named if each.adapter.case_prefix == CaseId.parse(arguments.case).layout] or named
        if reproducing and len(chosen) > 1:
            raise UsageError(f"--shrink, --script and --test take one adapter, such as {chosen[0].spec}")
        originals.extend(planning.find(each.adapter, arguments.case, settings.logits) for each in chosen)
        changed = [changes.applied(problem, changes.parse(arguments.change)) for problem in originals]
        return preparation.Plan(settings, [(each, [problem]) for each, problem in zip(chosen, changed, strict=True)])

    def reproduce(planned: Plan, report: Report) -> None:
        from conformance.engine.execution import Engine
        from conformance.engine.replay import shrink
        from conformance.losses.reproduction import take_home

        if not report.failures:
            print("the case does not fail, so there is nothing to reproduce")
            return
        ((implementation, (problem,)),) = planned.work
        failure = shrink.Failure(problem, planned.settings.seed, report.runs[0])
        if arguments.shrink:
            with Engine(planned.settings) as engine:
                failure = shrink.shrink(engine, implementation, failure)
        hand_over(implementation, originals[0], failure, planned.settings, arguments.shrink, arguments.script)
        if arguments.test:
            try:
                test = take_home.render(implementation, failure, planned.settings, arguments.test)
                outputs.write(arguments.test, test, outputs.TEST)
                said = f"wrote a test, which was seen to fail; run it with: pytest {shlex.quote(arguments.test)}"
            except UsageError as why:
                said = str(why)
            terminal.say(terminal.console(), said)

    return _run_and_report(arguments, settings, plan, reproduce if reproducing else None)


def hand_over(
    implementation: Implementation,
    original: Problem,
    failure: Failure,
    settings: Settings,
    shrunk: bool,
    path: str | None,
) -> None:
    """Report a failure from shrinking or fuzzing. ``original`` is the table's problem that it derives from.

    If ``shrunk``, print its sizes, messages and replay command. If ``path`` is given, write its script there.
    """
    from conformance.engine.replay import script
    from conformance.losses import planning

    out, flags = terminal.console(), settings.replay_flags(with_logits=original.file is not None)
    case = planning.fit(failure.problem, implementation.adapter)
    if shrunk:
        sizes = f"{case.grouping.world} rank(s), tokens {list(case.tokens)}, {case.partition.columns} classes"
        terminal.say(out, f"\nshrunk to {sizes}", "bold")
        for result in summary.gravest_first(failure.run.failures):
            terminal.say(out, summary.block(result))
        terminal.say(out, replay_command(implementation, original, failure, settings))
    if path:
        flags = [os.path.abspath(flag) if flag == settings.logits else flag for flag in flags]
        outputs.write(path, script.render(implementation, original, failure, flags), outputs.SCRIPT)
        terminal.say(
            out, f"wrote a script; run it with: torchrun --standalone --nproc-per-node {case.grouping.world} {path}"
        )


def replay_command(implementation: Implementation, original: Problem, found: Failure, settings: Settings) -> str:
    """Return the shell command that replays ``found``, as a ``--change`` to the problem ``original``."""
    from conformance.engine.replay import changes

    flags = [*settings.replay_flags(with_logits=original.file is not None), "--seed", str(found.seed)]
    change = json.dumps(changes.between(original, found.problem))
    return shlex.join(["conformance", "replay", implementation.spec, str(original.id), *flags, "--change", change])


def shared_settings(arguments: Namespace) -> Settings:
    """Build the settings from the flags that ``check``, ``replay`` and ``fuzz`` have in common."""
    shared = ("backend", "device", "require_gpus", "seed", "timeout", "logits", "strict")
    given: dict[str, Any] = {name: getattr(arguments, name, None) for name in shared}
    return Settings(**given, fail_on=severities.parse(getattr(arguments, "fail_on", None)))


def _run_and_report(
    arguments: Namespace,
    settings_of: Callable[[], Settings],
    plan: Callable[[Settings, bool], Plan],
    afterwards: Callable[[Plan, Report], None] | None = None,
) -> int:
    """Plan and run the checks, write the reports, and return the exit code.

    Under torchrun, the launcher's processes are the ranks. ``afterwards`` is called only without a launcher.
    """
    launcher = "TORCHELASTIC_RUN_ID" in os.environ
    paths = _report_paths(arguments)
    void_reports(arguments, "the run did not finish")
    others = (getattr(arguments, name, None) for name in ("baseline", "logits", "script", "test"))
    outputs.check_distinct(*paths.values(), *others)
    for path in paths.values():
        outputs.check(path, outputs.JSON_REPORT)

    def run(host: Host | None) -> int:
        report = Report()
        with _reporting_usage_errors(paths):
            zygote.get()  # start the fork server now, so that it imports torch while this process does
            try:
                planned = plan(settings, host is None)
            except KeyboardInterrupt:
                return _conclude(Report(problems=[INTERRUPTED]), paths, arguments)
        _run(planned, report, host)
        code = _conclude(report, paths, arguments)
        if settings.update_baseline:
            state = "is up to date" if existed else "was created"
            heading = f"{settings.baseline} {state if report.complete else 'was left as it was'}"
            terminal.say(terminal.console(), "\n  ".join([heading, *report.baseline_changes]))
        if afterwards and host is None:
            afterwards(planned, report)
        return code

    with _reporting_usage_errors(paths):
        settings = settings_of()
        existed = os.path.exists(settings.baseline or "")
        if launcher:
            world = int(os.environ["WORLD_SIZE"])
            if settings.world_sizes not in (None, (world,)):
                raise UsageError(f"the launcher started {world} ranks, so the world size can only be {world}")
            from conformance.ranks.processes import launched

            settings = replace(settings, world_sizes=(world,))
            launched.take_part(settings, lambda host: exit_code(lambda: run(host)))
    return run(None)


def void_reports(arguments: Namespace, why: str) -> None:
    """Replace earlier reports with one that says ``why``, so that an old report cannot pass for a new one."""
    paths = _report_paths(arguments)
    earlier = {form: path for form, path in paths.items() if files.is_regular(path) and os.path.getsize(path)}
    for form, path in earlier.items():
        with contextlib.suppress(UsageError):  # the user's own file, which the run then refuses
            Report(problems=[why]).write(path, form)


def _run(planned: Plan, report: Report, host: Host | None) -> None:
    from conformance.engine import execution

    try:
        with terminal.progress(terminal.console(), sum(len(cases) for _, cases in planned.work)) as advance:
            execution.run(planned, report, advance, host)
    except KeyboardInterrupt:
        report.problems.append(INTERRUPTED)
    except UsageError as error:
        report.problems.append(str(error))


def _report_paths(arguments: Namespace) -> dict[str, str]:
    """Return the path of each requested report format. Under a launcher, only rank 0 has any."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return {}
    return {form: path for form in FORMS if (path := getattr(arguments, form))}


@contextlib.contextmanager
def _reporting_usage_errors(paths: dict[str, str]) -> Iterator[None]:
    """Write any ``UsageError`` from the block to the report files, then raise it again."""
    try:
        yield
    except UsageError as error:
        _write(Report(problems=[str(error)]), paths)
        raise


def _write(report: Report, paths: dict[str, str]) -> None:
    for form, path in paths.items():
        try:
            report.write(path, form)
        except UsageError as error:
            report.problems.append(str(error))


def _conclude(report: Report, paths: dict[str, str], arguments: Namespace) -> int:
    _write(report, paths)
    terminal.show(report, terminal.console(), arguments.verbose)
    return report.exit_code
