"""The report in a terminal, or as plain text where the output is a log."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import IO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from conformance.core.wording import printable
from conformance.report import summary
from conformance.report.model import CORE_CHECKS, CaseRun, Results

_COLOURS = {"passed": "green", "failed": "bold red", "xpassed": "bold red", "xfailed": "yellow", "tolerated": "yellow"}


def console(stream: IO[str] | None = None) -> Console:
    """Create a console that writes to ``stream`` or stdout, and interprets no markup."""
    made = Console(file=stream, markup=False, highlight=False, emoji=False, force_terminal=False if stream else None)
    if not made.is_terminal:
        made.width = 200
    return made


@contextlib.contextmanager
def progress(out: Console, total: int) -> Iterator[Callable[[CaseRun], None]]:
    """Yield a callback for each finished case, which shows progress.

    A terminal gets a bar. A log gets a line for each implementation and number of ranks.
    """
    if not out.is_interactive:
        begun = set()

        def log(run: CaseRun) -> None:
            if (run.implementation, run.ranks) not in begun:
                begun.add((run.implementation, run.ranks))
                say(out, f"checking {run.implementation} on {run.ranks} rank(s)")

        yield log
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, TextColumn("{task.fields[failed]}", style="red"), console=out, transient=True) as bar:
        task, failed = bar.add_task("starting the ranks", total=total, failed=""), 0

        def advance(run: CaseRun) -> None:
            nonlocal failed
            failed += run.failed
            count = f"{failed} failed" if failed else ""
            bar.update(task, advance=1, description=f"{run.implementation}, {run.ranks} rank(s)", failed=count)

        yield advance


@contextlib.contextmanager
def steps_progress(out: Console) -> Iterator[Callable[[str, int], None]]:
    """Yield a callback for a run's name and the steps that it has taken. A terminal gets a spinner, and a log lines."""

    def words(name: str, steps: int) -> str:
        return f"{name}: step {steps}" if steps else f"{name}: starting"

    if not out.is_interactive:
        yield lambda name, steps: say(out, words(name, steps))
        return
    with out.status("starting") as status:
        yield lambda name, steps: status.update(Text(words(name, steps)))


def show(report: Results, out: Console, verbose: bool = False) -> None:
    """Print the report: a line for each implementation, or its table if it has a failure or ``verbose`` is set."""
    parts = summary.summarise(report)
    common = [note for note in parts[0].notes if all(note in part.notes for part in parts)] if len(parts) > 1 else []
    for index, part in enumerate(parts):
        in_full, notes = verbose or part.causes, [note for note in part.notes if note not in common]
        if in_full or index == 0 or parts[index - 1].causes:
            out.print()
        say(out, part.name if in_full else part.line, "bold" if in_full else "")
        if in_full:
            out.print(_table(part, out.is_terminal))
        # If the run was not fully checked, show the facts even in the short form: they say why cases did not run.
        for fact in (part.facts if in_full or report.exit_code == 2 else []) + notes:
            say(out, f"  {fact}", "dim")
        for cause in part.causes[: summary.CAUSES_SHOWN]:
            out.print()
            heading, _, rest = cause.block.partition("\n")
            say(out, heading, "bold yellow" if cause.example.newer or cause.example.tolerated else "bold red")
            say(out, rest)
        if more := part.causes[summary.CAUSES_SHOWN :]:
            say(out, f"\nand {len(more)} more causes, which --json records")
    for note in common:
        say(out, f"for each of them, {note}", "dim")
    out.print()
    for problem in report.problems:
        say(out, problem, "yellow")
    say(out, summary.verdict(report), {0: "bold green", 1: "bold red", 2: "bold yellow"}[report.exit_code])


def as_text(report: Results) -> str:
    stream = io.StringIO()
    show(report, console(stream))
    return stream.getvalue()


def say(out: Console, text: str, style: str = "") -> None:
    """Print ``text`` unwrapped, so that commands can be copied, and with control characters made harmless."""
    shown = printable(text).encode(out.encoding, "replace").decode(out.encoding)
    out.print(Text(shown, style), soft_wrap=True)


def _table(part: summary.Summary, fancy: bool) -> Table:
    table = Table(box=box.ROUNDED if fancy else box.ASCII2)
    table.add_column("check")
    for size, where in part.columns.items():
        table.add_column(f"world size {size}\n{where}", justify="right")
    for check, cells in part.rows.items():
        row = (Text(cell.text, _COLOURS.get(cell.status, "dim")) for cell in cells)
        table.add_row(check, *row, end_section=check == CORE_CHECKS[-1])
    return table
