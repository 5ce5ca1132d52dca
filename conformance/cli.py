"""The ``conformance`` command."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from conformance import adapters, api
from conformance.errors import UsageError
from conformance.report import files, terminal
from conformance.report.model import Report
from conformance.settings import BACKENDS, DEFAULT_TIMEOUT, LEVELS, Settings, parse_world_sizes

IMPL_HELP = "package.module:name, path/file.py:name, path/file.py, or a name from `conformance list`"


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 if everything conforms, 1 if a check failed, and 2 if the run could not be made."""
    arguments = _parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return arguments.command(arguments)
    except UsageError as error:
        print(f"conformance: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("conformance: interrupted", file=sys.stderr)
    except Exception:  # Python's own exit code, 1, would say that a check failed
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, before)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="conformance",
        description="Check a sharded cross-entropy against F.cross_entropy, across world sizes.",
        epilog="Exit 0: it conforms. Exit 1: a check failed. Exit 2: it could not run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    running = argparse.ArgumentParser(add_help=False)
    add = running.add_argument
    add("--backend", choices=BACKENDS, default="auto", help="auto: NCCL where the GPUs suffice, else gloo")
    add("--seed", type=int, default=0, metavar="N", help="of the inputs (default: 0)")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one call (default: 60)")
    add("--logits", metavar="FILE", help="add cases from a .pt or .npz file with the keys logits and target")
    add("--strict", action="store_true", help="allow nothing for F.cross_entropy's own error")
    add("--json", metavar="FILE", help="write the report as JSON")

    check = commands.add_parser("check", parents=[running], help="check implementations")
    check.set_defaults(command=_check)
    add = check.add_argument
    add("implementations", nargs="*", metavar="IMPL", help=f"{IMPL_HELP} (default: the losses in impls)")
    add("--level", choices=LEVELS, default="standard", help="how many cases (default: standard)")
    add("--world-sizes", metavar="1,2,4", help="default: 1,2,3,4, and 8 at level full")
    add("-k", metavar="EXPR", help="only cases whose id matches, such as 'bf16 and not smoothing'")
    add("-x", "--exitfirst", action="store_true", help="end each implementation's run at its first failure")

    replay = commands.add_parser("replay", parents=[running], help="run one case again")
    replay.set_defaults(command=_replay)
    replay.add_argument("implementation", metavar="IMPL", help=IMPL_HELP)
    replay.add_argument("case", metavar="CASE_ID")

    commands.add_parser("list", help="show the implementations that have a name").set_defaults(command=_list)

    init = commands.add_parser("init", help="write a starting adapter from a function's signature")
    init.set_defaults(command=_init)
    init.add_argument("function", metavar="package.module:function")
    init.add_argument("-o", "--output", metavar="FILE", help="default: FUNCTION_adapter.py; - only prints it")
    return parser


def _settings(arguments: argparse.Namespace) -> Settings:
    if arguments.json:
        files.check_writable(arguments.json)
    return Settings(
        backend=arguments.backend,
        seed=arguments.seed,
        timeout=arguments.timeout,
        logits=arguments.logits,
        strict=arguments.strict,
    )


def _check(arguments: argparse.Namespace) -> int:
    settings = replace(
        _settings(arguments),
        level=arguments.level,
        world_sizes=parse_world_sizes(arguments.world_sizes),
        select=arguments.k,
        exit_first=arguments.exitfirst,
    )
    report = Report()
    return _run(api.prepare(arguments.implementations, settings, report.problems), settings, arguments, report)


def _replay(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)

    from conformance import loading
    from conformance.cases import plan

    implementations = loading.resolve([arguments.implementation])
    in_layout = [each for each in implementations if arguments.case.startswith(f"{each.adapter.layout}-")]
    work = [(each, [plan.find(each.adapter, arguments.case, settings.logits)]) for each in in_layout or implementations]
    return _run(
        work, replace(settings, world_sizes=(work[0][1][0].grouping.world,), replaying=True), arguments, Report()
    )


def _run(work: api.Work, settings: Settings, arguments: argparse.Namespace, report: Report) -> int:
    out = terminal.console()
    try:
        with terminal.progress(out, {each.name: len(cases) for each, cases in work}) as advance:
            api.execute(work, settings, report, advance)
    except KeyboardInterrupt:
        report.problems.append("the run was interrupted")
    except UsageError as error:
        report.problems.append(str(error))
    try:
        if arguments.json:
            report.write_json(arguments.json)
    finally:
        terminal.show(report, out)
    return report.exit_code


def _list(arguments: argparse.Namespace) -> int:
    rows = [("name", "layout", "library"), *((entry.name, entry.layout, entry.state) for entry in adapters.listed())]
    width = max(len(name) for name, _, _ in rows)
    print("\n".join(f"{name:{width}}  {layout:8}  {state}" for name, layout, state in rows))
    return 0


def _init(arguments: argparse.Namespace) -> int:
    from conformance import scaffold

    text, path = scaffold.write(arguments.function, arguments.output)
    print(text, end="")
    if path:
        print(f"\nwrote {path}; next: conformance check {path} --level quick", file=sys.stderr)
    return 0


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt
