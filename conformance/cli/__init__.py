"""The ``conformance`` command."""

import json
import signal
from collections.abc import Sequence
from typing import Any, NoReturn

from conformance.cli.exit_codes import exit_code
from conformance.cli.parser import parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 if everything conforms, 1 if a check failed, and 2 if the run could not be made."""
    arguments = parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return exit_code(lambda: arguments.command(arguments))
    finally:
        signal.signal(signal.SIGTERM, before)


def replay_script(words: Sequence[str], changes: dict[str, Any]) -> int:
    """What a script from ``replay --script`` calls, under ``torchrun`` or not."""
    return main(["replay", *words, "--change", json.dumps(changes)])


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt
