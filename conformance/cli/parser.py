"""The command's subcommands, flags and help texts."""

import argparse
from collections.abc import Callable, Sequence

from conformance.cli import bench, commands, fuzz, parity, tools
from conformance.cli.bench import TUNE_SECONDS, VOCABULARIES
from conformance.core.flags import FLAGS
from conformance.training.parity.request import DEFAULT_STEPS, DEFAULT_TIMEOUT

IMPL_HELP = "package.module:name, path/file.py:name, path/file.py, or a name from `conformance list`"


def reports() -> argparse.ArgumentParser:
    """Build the parent parser that holds the flags for report files."""
    flags = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for flag, form in {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown", "html": "one HTML page"}.items():
        flags.add_argument(f"--{flag}", metavar="FILE", help=f"write the report as {form}")
    return flags


def _shared(*settings: str, parents: Sequence[argparse.ArgumentParser] = ()) -> argparse.ArgumentParser:
    """Build a parent parser with the named flags of ``FLAGS``, the table that the pytest plugin uses too."""
    flags = argparse.ArgumentParser(add_help=False, parents=parents)
    for name in settings:
        flags.add_argument(f"--{name.replace('_', '-')}", **FLAGS[name])
    return flags


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="conformance",
        description="Check whether two commands train the same model, or a sharded loss or a step against plain torch.",
        epilog="Exit 0: it conforms. Exit 1: a check failed. Exit 2: it could not run.",
    )
    choices = root.add_subparsers(required=True, metavar="COMMAND")
    hardware = _shared("backend", "device", "require_gpus", "timeout")
    judging = _shared("seed", "strict", parents=[hardware])
    reported = _shared("fail_on", parents=[reports()])
    reported.add_argument("-v", "--verbose", action="store_true", help="show each table, even if nothing failed")
    running = _shared("logits", parents=[judging, reported])

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, *parents: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        subparser = choices.add_parser(name, parents=parents, help=summary)
        subparser.set_defaults(command=run)
        return subparser

    recorded = argparse.ArgumentParser(add_help=False)
    steps = f"how many optimizer steps to judge (default: {DEFAULT_STEPS}, or as many as a recording has)"
    recorded.add_argument("--steps", type=int, metavar="N", help=steps)
    limit = "time limit for each step, and for starting and finishing (default: %(default)g)"
    recorded.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=limit)
    where = "cpu runs commands that were written for GPUs on CPUs and gloo; auto, the default, leaves it to them"
    recorded.add_argument("--device", default="auto", metavar="auto|cpu", help=where)

    add = command(
        "parity", parity.parity, "say whether two commands train the same model", recorded, reported
    ).add_argument
    add("reference", metavar="REFERENCE", help="the command that you trust, as one quoted line, or a recording of it")
    add("candidate", metavar="CANDIDATE", help="the command to judge, as one quoted line")
    logged = "also compare the numbers that this pattern's one group matches in the two outputs; may be repeated"
    add("--logged", action="append", default=[], metavar="REGEX", help=logged)

    add = command(
        "record", parity.record, "keep a command's first steps, as a reference for parity", recorded
    ).add_argument
    add("folder", metavar="FOLDER", help="a new or empty folder")
    add("reference", metavar="COMMAND", help="the command that you trust, as one quoted line")

    checking = _shared("level", "world_sizes", "baseline", parents=[running])
    add = command("check", commands.check, "check losses and training steps", checking).add_argument
    add("implementations", nargs="*", metavar="IMPL", help=f"{IMPL_HELP} (default: the losses in impls)")
    add("-k", metavar="EXPR", help="only cases whose id matches, such as 'bf16 and not smoothing'")
    add("-x", "--exitfirst", action="store_true", help="end each implementation's run at its first failure")
    add("--update-baseline", action="store_true", help="rewrite the baseline to match this run's results")

    add = command("replay", commands.replay, "run one case again", running).add_argument
    add("implementation", metavar="IMPL", help=IMPL_HELP)
    add("case", metavar="CASE_ID", help="a case id from a report, such as vocab-w2-fp32-edge_targets")
    add("--change", metavar="JSON", help="fields of the case to override, as --shrink and fuzz print them")
    add("--shrink", action="store_true", help="find the fewest ranks, tokens and classes that still fail")
    add("--script", metavar="FILE", help="write the failure as a script, for python or torchrun")
    add("--test", metavar="FILE", help="write the failure as a short pytest file that does not need this package")

    add = command("fuzz", fuzz.fuzz, "search for failures with randomly drawn cases", judging).add_argument
    add("implementations", nargs="+", metavar="IMPL", help=IMPL_HELP)
    add("--minutes", type=float, default=5, metavar="N", help="total time for the search (default: 5)")
    add("--world-sizes", metavar="1,2,4", help="numbers of ranks; default: 1,2,3,4")
    add(
        "--scripts",
        default="fuzz-failures",
        metavar="FOLDER",
        help="where to write a script for each failure (default: %(default)s)",
    )

    command("list", tools.list_names, "list the implementations that can be checked by name")

    add = command("init", tools.init, "write an adapter for a function, by trying it", hardware).add_argument
    add("function", metavar="package.module:function")
    add("-o", "--output", metavar="FILE", help="the file to write, or - to only print (default: FUNCTION_adapter.py)")

    add = command("compare", tools.compare, "show what changed between two JSON reports").add_argument
    add("old", metavar="OLD.json")
    add("new", metavar="NEW.json")

    timing = command("bench", bench.bench, "time implementations against PyTorch and installed libraries", hardware)
    add = timing.add_argument
    add("implementations", nargs="*", metavar="IMPL", help=f"{IMPL_HELP} (default: impls-vocab)")
    add("--tokens", metavar="N,N", help="numbers of tokens; default: 1024,8192 on GPUs, and 16,128 on CPUs")
    add("--vocab", metavar="N,N", help=f"vocabulary sizes, before sharding (default: {VOCABULARIES})")
    add("--shapes", metavar="NxV,NxV", help="tokens x vocabulary, in place of every pair of --tokens and --vocab")
    add("--width", default="768", metavar="N,N", help="hidden sizes, for linear losses (default: 768)")
    add("--ignored", default="0", metavar="P,P", help="fractions of tokens to ignore, such as 0,0.75")
    add(
        "--softcap", default="0", metavar="C,C", help="logit soft caps for the cross-entropies, such as 0,30; 0 is none"
    )
    add("--candidates", metavar="K,K", help="time log-probs over this many sampled classes for each token, such as 64")
    add("--dtypes", default="fp32,bf16", metavar="A,B", help="dtypes of the inputs (default: %(default)s)")
    add("--world-sizes", metavar="1,2,4", help="numbers of ranks; default: 1,2")
    add("--repeats", type=int, default=7, metavar="N", help="timed calls of each implementation (default: 7)")
    add("--threads", type=int, default=1, metavar="N", help="CPU threads for each rank (default: 1)")
    add("--no-peers", action="store_true", help="measure only the named implementations")
    add("--json", metavar="FILE", help="write the figures as JSON")
    add("--plot", metavar="FILE.svg", help="write a plot")
    add = timing.add_argument_group("tuning the Triton kernels of impls, in place of a benchmark").add_argument
    where = "write the fastest tiles to FILE; by default to impls itself, as the table for this kind of GPU"
    add("--tune", nargs="?", const="", metavar="FILE", help=where)
    add("--tune-seconds", type=float, metavar="SECONDS", help=f"time limit for --tune (default: {TUNE_SECONDS:g})")
    return root
