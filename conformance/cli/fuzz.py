"""``conformance fuzz``: checks losses on randomly drawn cases for a given time, and shrinks each failure."""

import itertools
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator

from conformance.cli.commands import hand_over, replay_command, settings_from
from conformance.core.errors import UsageError
from conformance.ranks.processes import zygote
from conformance.report import files, outputs, terminal


def fuzz(arguments: Namespace) -> int:
    """Fuzz each implementation, and write a script for each failure. Return 1 if any was found, and otherwise 0."""
    if not 0 < arguments.minutes < math.inf:
        raise UsageError(f"--minutes must be a positive number, got {arguments.minutes:g}")
    settings = settings_from(arguments)
    files.check_writable(os.path.join(arguments.scripts, "script.py"))
    zygote.get()

    from conformance import wings
    from conformance.engine.execution import Engine
    from conformance.losses.fuzz.search import Search, share_in_passes

    losses, out = wings.only_losses(wings.load(arguments.implementations, settings), "fuzz"), terminal.console()
    failures, unchecked, numbers = 0, [], itertools.count(1)
    for loss in losses:
        # World size 1 goes last, since most faults need several ranks.
        worlds = sorted(filter(loss.declaration.runs_at, settings.worlds), key=lambda world: world == 1)
        paths = _script_paths(arguments.scripts, loss.name, numbers)
        with Engine(settings) as engine:
            search = Search(engine, loss)
            for failure in search.failures(worlds, settings.seed, 60 * arguments.minutes / len(losses)):
                failures += 1
                plain = search.plain(failure.problem.grouping.world)
                hand_over(loss, plain, failure, settings, shrunk=True, script_path=next(paths))
        terminal.say(out, f"\n{loss.name}: {search.judged:,} cases were judged", "bold")
        if search.closest and share_in_passes(search.closest.run):
            plain = search.plain(search.closest.problem.grouping.world)
            terminal.say(out, f"  largest error in a pass: {share_in_passes(search.closest.run):.2f} of the tolerance")
            terminal.say(out, f"  to see that pass: {replay_command(loss, plain, search.closest, settings)}", "dim")
        if not search.judged:
            unchecked.append(loss.name)
    if failures:
        terminal.say(out, f"\n{failures} FAILURE(S) FOUND", "bold red")
        return 1
    if unchecked:
        raise UsageError(
            f"no case of {', '.join(unchecked)} ran far enough to check a gradient: try `conformance check`"
        )
    terminal.say(out, "\nNO FAILURE FOUND", "bold green")
    return 0


def _script_paths(folder: str, name: str, numbers: Iterator[int]) -> Iterator[str]:
    """Yield a numbered path for each script of the loss ``name``, skipping files that the suite didn't write."""
    for number in numbers:
        path = os.path.join(folder, re.sub(r"\W", "_", f"{name}_{number}") + ".py")
        if outputs.may_replace(path, outputs.SCRIPT):
            yield path
