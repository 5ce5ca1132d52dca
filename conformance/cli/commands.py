"""What each subcommand does. Those that need torch import it only once their arguments are sound."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from conformance import adapters, api
from conformance.cli import exit_code
from conformance.errors import UsageError
from conformance.report import differences, files, json_format, terminal
from conformance.report.model import FORMS, Report
from conformance.settings import Settings, parse_world_sizes

if TYPE_CHECKING:
    from conformance.runner.pool import Host

INTERRUPTED = "the run was interrupted"


def check(arguments: Namespace) -> int:
    launcher = "TORCHELASTIC_RUN_ID" in os.environ
    settings = replace(
        _settings(arguments, writes=not launcher or os.environ["RANK"] == "0"),
        level=arguments.level,
        world_sizes=parse_world_sizes(arguments.world_sizes),
        select=arguments.k,
        exit_first=arguments.exitfirst,
        baseline=arguments.baseline,
        update_baseline=arguments.update_baseline,
    )
    if not launcher:
        return _check(arguments, settings, None)
    world = int(os.environ["WORLD_SIZE"])
    if settings.world_sizes not in (None, (world,)):
        raise UsageError(f"the launcher started {world} ranks, so --world-sizes can only be {world}")
    from conformance.runner import launched

    settings = replace(settings, world_sizes=(world,))
    launched.take_part(settings, lambda host: exit_code(lambda: _check(arguments, settings, host)))


def replay(arguments: Namespace) -> int:
    settings = _settings(arguments)

    from conformance import loading
    from conformance.cases import plan

    named = loading.resolve([arguments.implementation])
    implementations = [each for each in named if arguments.case.startswith(f"{each.adapter.layout}-")] or named
    work = [(each, [plan.find(each.adapter, arguments.case, settings.logits)]) for each in implementations]
    reproducing = arguments.shrink or arguments.script
    if reproducing and len(work) > 1:
        raise UsageError(f"--shrink and --script take one adapter, such as {implementations[0].spec}")
    if arguments.script:
        files.check_writable(arguments.script)
    settings, report = replace(settings, world_sizes=(work[0][1][0].grouping.world,), replaying=True), Report()
    code = _run(work, settings, arguments, report, None)
    if reproducing and report.failures:
        _reproduce(work, settings, arguments, report)
    elif reproducing:
        print("the case does not fail, so there is nothing to reproduce")
    return code


def list_names(arguments: Namespace) -> int:
    rows = [("name", "layout", "library"), *((entry.name, entry.layout, entry.state) for entry in adapters.listed())]
    width = max(len(name) for name, _, _ in rows)
    print("\n".join(f"{name:{width}}  {layout:8}  {state}" for name, layout, state in rows))
    return 0


def init(arguments: Namespace) -> int:
    from conformance import scaffold

    text, path = scaffold.write(arguments.function, arguments.output)
    print(text, end="")
    if path:
        print(f"\nwrote {path}; next: conformance check {path} --level quick", file=sys.stderr)
    return 0


def compare(arguments: Namespace) -> int:
    print(differences.describe(json_format.load(arguments.old), json_format.load(arguments.new)))
    return 0


def _settings(arguments: Namespace, writes: bool = True) -> Settings:
    paths = [path for form in FORMS if (path := getattr(arguments, form))]
    for path in paths if writes else ():
        files.check_writable(path)
    others = (getattr(arguments, name, None) for name in ("baseline", "logits", "script"))
    every = [os.path.realpath(path) for path in (*paths, *filter(None, others))]
    if twice := [path for path in every if every.count(path) > 1]:
        raise UsageError(f"{twice[0]} is named twice, and one use would overwrite the other")
    shared = ("backend", "device", "require_gpus", "seed", "timeout", "logits", "strict")
    return Settings(**{name: getattr(arguments, name) for name in shared})


def _check(arguments: Namespace, settings: Settings, host: Host | None) -> int:
    report = Report()
    try:
        work = api.prepare(arguments.implementations, settings, report.problems, local=host is None)
    except KeyboardInterrupt:  # an earlier run's report must not pass for this one's
        report.problems.append(INTERRUPTED)
        return _conclude(report, arguments)
    return _run(work, settings, arguments, report, host)


def _run(work: api.Work, settings: Settings, arguments: Namespace, report: Report, host: Host | None) -> int:
    out = terminal.console()
    try:
        with terminal.progress(out, {each.name: len(cases) for each, cases in work}) as advance:
            api.execute(work, settings, report, advance, host)
    except KeyboardInterrupt:
        report.problems.append(INTERRUPTED)
    except UsageError as error:
        report.problems.append(str(error))
    code = _conclude(report, arguments)
    if settings.update_baseline:
        terminal.say(out, f"{settings.baseline} {'is up to date' if report.complete else 'was left as it was'}")
    return code


def _conclude(report: Report, arguments: Namespace) -> int:
    for form in FORMS:
        try:
            if path := getattr(arguments, form):
                report.write(path, form)
        except UsageError as error:
            report.problems.append(str(error))
    terminal.show(report, terminal.console())
    return report.exit_code


def _reproduce(work: api.Work, settings: Settings, arguments: Namespace, report: Report) -> None:
    from conformance.cases.fitting import fit
    from conformance.report import summary
    from conformance.reproduce import script, shrink
    from conformance.runner.session import Runner

    ((implementation, (case,)),), out = work, terminal.console()
    failure = shrink.Failure(case, settings.seed, report.runs[0])
    if arguments.shrink:
        with Runner(settings) as runner:
            failure = shrink.shrink(runner, implementation, failure)
    case = fit(failure.case, implementation.adapter)
    if arguments.shrink:
        sizes = f"{case.grouping.world} rank(s), tokens {list(case.tokens)}, {sum(case.class_sizes)} classes"
        terminal.say(out, f"\nshrunk to {sizes}", "bold")
        for result in failure.run.failures:
            terminal.say(out, summary.block(result, ""))
    if arguments.script:
        strict = settings.strict or implementation.strict
        files.write(arguments.script, script.render(implementation, failure, case, strict, arguments.script))
        terminal.say(out, f"wrote it: torchrun --standalone --nproc-per-node {case.grouping.world} {arguments.script}")
