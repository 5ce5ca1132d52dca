"""The ``conformance`` command."""

import argparse
import contextlib
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from conformance.cli import reporting
from conformance.cli.exit_codes import exit_code
from conformance.cli.parser import parser, reports


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Return 0 if everything conforms, 1 if a check failed, and 2 if the run could not be made."""
    arguments = _parse(sys.argv[1:] if argv is None else list(argv))
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return exit_code(lambda: arguments.command(arguments))
    finally:
        signal.signal(signal.SIGTERM, before)


def replay_script(words: Sequence[str], changes: dict[str, Any]) -> int:
    """Replay a case and return the exit code. Scripts from ``replay --script`` call this, under torchrun or not.

    ``words`` are the arguments of ``conformance replay``, and ``changes`` is the value of its ``--change``.
    """
    return main(["replay", *words, "--change", json.dumps(changes)])


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the command line. If it is invalid, first void any earlier reports at the paths that it names."""
    try:
        return parser().parse_args(words)
    except SystemExit as stop:
        if stop.code and words[:1] in (["check"], ["replay"], ["parity"]):
            with contextlib.suppress(argparse.ArgumentError):
                reporting.void(reports().parse_known_args(words)[0], "the command line was refused")
        raise


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt
