"""The subcommands that check nothing."""

import sys
from argparse import Namespace

from conformance import adapters
from conformance.report import differences, json_format, terminal


def list_names(arguments: Namespace) -> int:
    rows = [("name", "layout", "library"), *((entry.name, entry.layout, entry.state) for entry in adapters.listed())]
    width = max(len(name) for name, _, _ in rows)
    terminal.say(terminal.console(), "\n".join(f"{name:{width}}  {layout:8}  {state}" for name, layout, state in rows))
    return 0


def init(arguments: Namespace) -> int:
    from conformance import scaffold

    text, path = scaffold.write(arguments.function, arguments.output)
    print(text, end="")
    if path:
        print(f"\nwrote {path}; next: conformance check {path} --level quick", file=sys.stderr)
    return 0


def compare(arguments: Namespace) -> int:
    terminal.say(
        terminal.console(), differences.describe(json_format.load(arguments.old), json_format.load(arguments.new))
    )
    return 0
