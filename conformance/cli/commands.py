"""The ``check`` and ``replay`` subcommands. They import torch only after their arguments are validated."""

from __future__ import annotations

import functools
import json
import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from conformance.cli import reporting
from conformance.cli.exit_codes import exit_code
from conformance.core.errors import UsageError
from conformance.core.flags import FLAGS
from conformance.core.ids import CaseId, Grouping
from conformance.core.settings import Settings
from conformance.engine.problems import BaseProblem, Failure
from conformance.engine.replay import changes
from conformance.ranks.processes import zygote
from conformance.report import outputs, summary, terminal
from conformance.report.report import Report

if TYPE_CHECKING:
    from conformance.engine.preparation import Plan
    from conformance.engine.subject import AnySubject
    from conformance.ranks.processes.pool import Host


def settings_from(arguments: Namespace, **more: Any) -> Settings:
    """Build the settings from whichever of the shared flags this subcommand has, and from ``more``."""
    return Settings.parse(**{name: getattr(arguments, name, None) for name in FLAGS} | more)


def check(arguments: Namespace) -> int:
    """Run ``conformance check``, and return its exit code."""

    def settings() -> Settings:
        own = {"select": arguments.k, "exit_first": arguments.exitfirst, "update_baseline": arguments.update_baseline}
        return settings_from(arguments, **own)

    def plan(settings: Settings, local: bool) -> Plan:
        from conformance import wings

        return wings.plan(arguments.implementations, settings, local)

    return _run_and_report(arguments, settings, plan)


def replay(arguments: Namespace) -> int:
    """Run ``conformance replay``: one case, then any shrinking, script or test. Return the exit code."""
    reproducing = arguments.shrink or arguments.script or arguments.test

    def settings() -> Settings:
        if arguments.script:
            outputs.check(arguments.script, outputs.SCRIPT)
        if arguments.test:
            if not arguments.test.endswith(".py"):
                raise UsageError(f"pytest would not run {arguments.test}: give the test a name such as test_bug.py")
            outputs.check(arguments.test, outputs.TEST)
        changed_ranks = Grouping.read(str(changes.parse(arguments.change).get("grouping")))
        grouping = changed_ranks or CaseId.parse(arguments.case).grouping
        return settings_from(arguments, world_sizes=grouping.world, replaying=True, change=arguments.change)

    def plan(settings: Settings, local: bool) -> Plan:
        from conformance import wings
        from conformance.engine.preparation import Plan

        named = wings.load([arguments.implementation], settings, infer=local)
        prefix = CaseId.parse(arguments.case).prefix
        chosen = [subject for subject in named if subject.declaration.case_prefix == prefix] or named
        if reproducing and len(chosen) > 1:
            example = chosen[0].implementation.spec
            raise UsageError(f"--shrink, --script and --test take one adapter, such as {example}")
        originals = {subject: subject.find(arguments.case, settings.logits) for subject in chosen}
        change = changes.parse(arguments.change)
        return Plan(settings, {subject: [changes.applied(problem, change)] for subject, problem in originals.items()})

    return _run_and_report(arguments, settings, plan, functools.partial(_reproduce, arguments) if reproducing else None)


def _reproduce(arguments: Namespace, plan: Plan, report: Report) -> None:
    """After a replayed case has failed, shrink it and write it as a script or a test, as the flags ask."""
    from conformance.engine.execution import Engine
    from conformance.engine.replay.shrink import shrink

    if not report.failures:
        print("the case does not fail, so there is nothing to reproduce")
        return
    settings, subject = plan.settings, next(iter(plan.work))
    failure = Failure(plan.work[subject][0], settings.seed, report.runs[0])
    if arguments.shrink:
        with Engine(settings) as engine:
            failure = shrink(engine, subject, failure)
    original = subject.find(arguments.case, settings.logits)
    hand_over(subject, original, failure, settings, shrunk=arguments.shrink, script_path=arguments.script)
    if arguments.test:
        try:
            outputs.write(arguments.test, subject.standalone_test(failure, settings, arguments.test), outputs.TEST)
            said = f"wrote a test, which was seen to fail; run it with: pytest {shlex.quote(arguments.test)}"
        except UsageError as why:
            said = f"no test was written: {why}. --script writes any failure, and needs this package"
        terminal.say(terminal.console(), said)


def hand_over(
    subject: AnySubject,
    original: BaseProblem,
    failure: Failure[Any],
    settings: Settings,
    *,
    shrunk: bool,
    script_path: str | None,
) -> None:
    """Report a failure that shrinking or fuzzing derived from ``original``, a problem in the suite's table.

    If ``shrunk``, print its sizes, messages and replay command. If ``script_path`` is given, write its script there.
    """
    from conformance.engine.replay import script

    out, world = terminal.console(), failure.problem.grouping.world
    if shrunk:
        sizes = subject.describe_sizes(subject.fit(failure.problem))
        terminal.say(out, f"\nshrunk to {world} rank(s), {sizes}", "bold")
        for result in summary.gravest_first(failure.run.failures):
            terminal.say(out, summary.block(result))
        terminal.say(out, replay_command(subject, original, failure, settings))
    if script_path:
        flags = settings.replay_flags(with_logits=original.is_from_file)
        flags = [os.path.abspath(flag) if flag == settings.logits else flag for flag in flags]
        outputs.write(script_path, script.render(subject, original, failure, flags), outputs.SCRIPT)
        terminal.say(out, f"wrote a script; run it with: torchrun --standalone --nproc-per-node {world} {script_path}")


def replay_command(subject: AnySubject, original: BaseProblem, found: Failure[Any], settings: Settings) -> str:
    """Return the shell command that replays ``found``, as a ``--change`` to the problem ``original``."""
    changed = replace(settings, seed=found.seed, change=json.dumps(changes.between(original, found.problem)))
    return changed.replay_command(subject.implementation.spec, str(original.id), original.is_from_file)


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
    paths = reporting.prepare(arguments)

    def run(host: Host | None) -> int:
        report = Report()
        with reporting.usage_errors_to(paths):
            zygote.get()  # start the fork server now, so that it imports torch while this process does
            try:
                planned = plan(settings, host is None)
            except KeyboardInterrupt:
                return reporting.conclude(Report(problems=[reporting.INTERRUPTED]), paths, arguments)
        _run(planned, report, host)
        code = reporting.conclude(report, paths, arguments)
        if settings.update_baseline:
            state = "now matches this run" if existed else "was created"
            heading = f"{settings.baseline} {state if report.complete else 'was left as it was'}"
            terminal.say(terminal.console(), "\n  ".join([heading, *report.baseline_changes]))
        if afterwards and host is None:
            afterwards(planned, report)
        return code

    with reporting.usage_errors_to(paths):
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


def _run(planned: Plan, report: Report, host: Host | None) -> None:
    from conformance.engine import execution

    try:
        with terminal.progress(terminal.console(), sum(map(len, planned.work.values()))) as advance:
            execution.run(planned, report, advance, host)
    except KeyboardInterrupt:
        report.problems.append(reporting.INTERRUPTED)
    except UsageError as error:
        report.problems.append(str(error))
