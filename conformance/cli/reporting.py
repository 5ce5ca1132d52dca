"""The report files of a subcommand: checked before its run, and written however that ends."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator

from conformance.core.errors import UsageError
from conformance.report import files, outputs, terminal
from conformance.report.report import FORMS, Report

INTERRUPTED = "the run was interrupted"


def prepare(arguments: Namespace) -> dict[str, str]:
    """Void any earlier reports, make sure that the new ones can be written, and return their paths by format."""
    paths = _paths(arguments)
    void(arguments, "the run did not finish")
    others = (getattr(arguments, name, None) for name in ("baseline", "logits", "script", "test"))
    outputs.check_distinct(*paths.values(), *others)
    for path in paths.values():
        outputs.check(path, outputs.JSON_REPORT)
    return paths


def void(arguments: Namespace, why: str) -> None:
    """Replace earlier reports with one that says ``why``, so that an old report cannot pass for a new one."""
    paths = _paths(arguments)
    earlier = {form: path for form, path in paths.items() if files.is_regular(path) and os.path.getsize(path)}
    for form, path in earlier.items():
        with contextlib.suppress(UsageError):  # the user's own file, which the run then refuses
            Report(problems=[why]).write(path, form)


@contextlib.contextmanager
def usage_errors_to(paths: dict[str, str]) -> Iterator[None]:
    """Write any ``UsageError`` from the block to the report files, then raise it again."""
    try:
        yield
    except UsageError as error:
        _write(Report(problems=[str(error)]), paths)
        raise


def conclude(report: Report, paths: dict[str, str], arguments: Namespace) -> int:
    """Write and print the report, and return its exit code."""
    _write(report, paths)
    terminal.show(report, terminal.console(), arguments.verbose)
    return report.exit_code


def _paths(arguments: Namespace) -> dict[str, str]:
    """Return the path of each requested report format. Under a launcher, only rank 0 has any."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return {}
    return {form: getattr(arguments, form) for form in FORMS if getattr(arguments, form)}


def _write(report: Report, paths: dict[str, str]) -> None:
    for form, path in paths.items():
        try:
            report.write(path, form)
        except UsageError as error:
            report.problems.append(str(error))
