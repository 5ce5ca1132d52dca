"""The ``parity`` and ``record`` subcommands. They import torch only after their arguments are validated."""

import shlex
from argparse import Namespace
from pathlib import Path

from conformance.cli import reporting
from conformance.report import terminal
from conformance.report.report import Report
from conformance.training.parity.request import ALTERED_WEIGHTS, Request


def parity(arguments: Namespace) -> int:
    """Run ``conformance parity``, and return its exit code."""
    paths, report, out = reporting.prepare(arguments), Report(), terminal.console()
    with reporting.usage_errors_to(paths):
        request = Request.parse(
            arguments.steps, arguments.logged, arguments.timeout, arguments.fail_on, arguments.device
        )
        terminal.say(out, ALTERED_WEIGHTS, "yellow")
        try:
            from conformance.training.parity import procedure

            with terminal.steps_progress(out) as progress:
                procedure.compare(arguments.reference, arguments.candidate, request, report, progress)
        except KeyboardInterrupt:
            report.problems.append(reporting.INTERRUPTED)
    return reporting.conclude(report, paths, arguments)


def record(arguments: Namespace) -> int:
    """Run ``conformance record``, and return its exit code."""
    request = Request.parse(arguments.steps, timeout=arguments.timeout, device=arguments.device)
    out = terminal.console()
    terminal.say(out, ALTERED_WEIGHTS, "yellow")
    from conformance.training.parity import procedure

    with terminal.steps_progress(out) as progress:
        run = procedure.record(Path(arguments.folder), arguments.reference, request, progress)
    compare = f"conformance parity {shlex.quote(arguments.folder)} 'COMMAND'{' --device cpu' * request.on_cpu}"
    terminal.say(out, f"recorded {len(run.steps)} step(s). Hold another command to them with: {compare}", "bold green")
    return 0
