"""Conversion of any error that stops a command into exit code 2."""

import sys
import traceback
from collections.abc import Callable

from conformance.core.errors import UsageError
from conformance.core.wording import printable


def exit_code(command: Callable[[], int]) -> int:
    """Run ``command`` and return its exit code. If it raises or is interrupted, print why and return 2."""
    try:
        return command()
    except (UsageError, OSError) as error:
        print(f"conformance: error: {printable(str(error))}", file=sys.stderr)
    except KeyboardInterrupt:
        print("conformance: interrupted", file=sys.stderr)
    except Exception:  # Python's own exit code, 1, would say that a check failed
        traceback.print_exc()
    return 2
