"""The ``conformance`` command."""

import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from conformance.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 if everything conforms, 1 if a check failed, and 2 if the run could not be made."""
    from conformance.cli.parser import parser

    arguments = parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return exit_code(lambda: arguments.command(arguments))
    finally:
        signal.signal(signal.SIGTERM, before)


def exit_code(command: Callable[[], int]) -> int:
    try:
        return command()
    except UsageError as error:
        print(f"conformance: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("conformance: interrupted", file=sys.stderr)
    except Exception:  # Python's own exit code, 1, would say that a check failed
        traceback.print_exc()
    return 2


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt
