"""The subcommands that run no checks: ``list``, ``init`` and ``compare``."""

import sys
from argparse import Namespace
from pathlib import Path

from conformance import adapters
from conformance.cli.commands import settings_from
from conformance.core.wording import printable
from conformance.ranks.processes import zygote
from conformance.report import differences, json_format, outputs, terminal


def list_names(arguments: Namespace) -> int:
    """Print each listed implementation's name and layout, and the state of its library."""
    rows = [("name", "layout", "library"), *((entry.name, entry.layout, entry.state) for entry in adapters.listed())]
    width = max(len(name) for name, _, _ in rows)
    terminal.say(terminal.console(), "\n".join(f"{name:{width}}  {layout:12}  {state}" for name, layout, state in rows))
    return 0


def init(arguments: Namespace) -> int:
    """Infer an adapter for a function, print its source, and write it to a new file unless the output is "-"."""
    settings = settings_from(arguments)
    name = arguments.function.removesuffix(".apply").rpartition(":")[2].rpartition(".")[2]
    path = None if arguments.output == "-" else Path(arguments.output or f"{name}_adapter.py")
    if path:
        outputs.check(path, outputs.ADAPTER)
    zygote.get()

    from conformance.losses.inference import search
    from conformance.ranks.processes import placement

    placement.check_available(settings)
    found = search.infer(arguments.function, settings)
    root = found.reading.candidate.root
    beside = path is not None and root is not None and path.resolve().parent == Path(root).resolve()
    text = found.reading.source([printable(note) for note in found.notes], None if beside else root)
    print(text, end="")
    if path:
        outputs.write(path, text, outputs.ADAPTER)
        print(f"\nwrote {path}; next: conformance check {path} --level quick", file=sys.stderr)
    return 0


def compare(arguments: Namespace) -> int:
    """Print what changed between two JSON reports. Returns 0 whatever the differences."""
    terminal.say(
        terminal.console(), differences.describe(json_format.load(arguments.old), json_format.load(arguments.new))
    )
    return 0
