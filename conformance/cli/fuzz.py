"""``conformance fuzz``."""

import itertools
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from conformance.cli.commands import hand_over, replay_command, shared_settings
from conformance.core.errors import UsageError
from conformance.core.settings import parse_world_sizes
from conformance.ranks.processes import zygote
from conformance.report import files, outputs, terminal


def fuzz(arguments: Namespace) -> int:
    """Fuzz each implementation, and write a script for each failure. Return 1 if any was found, and otherwise 0."""
    if not 0 < arguments.minutes < math.inf:
        raise UsageError(f"--minutes must be a positive number, got {arguments.minutes:g}")
    settings = replace(shared_settings(arguments), world_sizes=parse_world_sizes(arguments.world_sizes))
    files.check_writable(os.path.join(arguments.scripts, "script.py"))
    zygote.get()

    from conformance.engine.execution import Engine
    from conformance.engine.loading.resolving import refuse_trainers
    from conformance.engine.preparation import resolve
    from conformance.losses.fuzz.search import Search

    implementations, out = resolve(arguments.implementations, settings), terminal.console()
    refuse_trainers(implementations, "fuzz")
    failures, unchecked, numbers = 0, [], itertools.count(1)
    for each in implementations:
        # World size 1 goes last, since most faults need several ranks.
        worlds = sorted((w for w in settings.worlds if w in (each.adapter.world_sizes or [w])), key=lambda w: w == 1)
        paths = _script_paths(arguments.scripts, each.name, numbers)
        with Engine(settings) as engine:
            search = Search(engine, each)
            for failure in search.failures(worlds, settings.seed, 60 * arguments.minutes / len(implementations)):
                failures += 1
                hand_over(each, search.plain(failure.problem.grouping.world), failure, settings, True, next(paths))
        terminal.say(out, f"\n{each.name}: {search.judged:,} cases were judged", "bold")
        if (closest := search.closest) and (
            passed := [r for r in closest.run.results if r.status == "passed" and r.share]
        ):
            plain = search.plain(closest.problem.grouping.world)
            terminal.say(out, f"  largest error in a pass: {max(r.share or 0 for r in passed):.2f} of the tolerance")
            terminal.say(out, f"  to see that pass: {replay_command(each, plain, closest, settings)}", "dim")
        unchecked += [] if search.judged else [each.name]
    if unchecked and not failures:
        raise UsageError(f"no case of {', '.join(unchecked)} was judged")
    terminal.say(
        out,
        f"\n{failures} FAILURE(S) FOUND" if failures else "\nNO FAILURE FOUND",
        "bold red" if failures else "bold green",
    )
    return 1 if failures else 0


def _script_paths(folder: str, name: str, numbers: Iterator[int]) -> Iterator[str]:
    """Yield a numbered path for each script of the implementation ``name``, passing over the user's own files."""
    for number in numbers:
        path = os.path.join(folder, re.sub(r"\W", "_", f"{name}_{number}") + ".py")
        if outputs.may_replace(path, outputs.SCRIPT):
            yield path
