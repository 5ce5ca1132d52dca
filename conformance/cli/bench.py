"""``conformance bench``."""

import contextlib
import itertools
import os
from argparse import Namespace

from conformance.bench.model import Row, Work
from conformance.declaration import DTYPES
from conformance.errors import UsageError, suggest
from conformance.report import files, terminal
from conformance.settings import Settings, parse_world_sizes


def bench(arguments: Namespace) -> int:
    """Exit 1 if a named implementation is wrong or fails, and 2 if one could not be measured at all."""
    named = {name: getattr(arguments, name) for name in ("backend", "device", "require_gpus", "timeout")}
    settings = Settings(world_sizes=parse_world_sizes(arguments.world_sizes), **named)
    vocabularies, widths = _sizes("--vocab", arguments.vocab), _sizes("--width", arguments.width)
    tokens = arguments.tokens and _sizes("--tokens", arguments.tokens)
    ignored = _parts(arguments.ignored)
    dtypes = arguments.dtypes.replace(",", " ").split() or [""]
    for dtype in set(dtypes) - set(DTYPES):
        raise UsageError(f"unknown dtype {dtype!r}{suggest(dtype, DTYPES)}")
    if min(arguments.repeats, arguments.threads) < 1:
        raise UsageError("--repeats and --threads must be at least 1")
    for path in filter(None, (arguments.json, arguments.plot)):
        files.check_output(path)

    from conformance import environment
    from conformance.bench import output, sweep
    from conformance.runner.placement import gpu_count

    gpus = gpu_count() if settings.device != "cpu" else 0
    worlds = settings.world_sizes or [size for size in (1, 2) if size <= (gpus or os.cpu_count() or 1)]
    tokens = tokens or ([1024, 8192] if gpus else [16, 128])
    entrants = sweep.entrants(arguments.implementations, not arguments.no_peers)
    kinds = sorted({(entrant.computes, entrant.fused) for entrant in entrants if not entrant.peer})
    jobs = [(width, computes) for computes, fused in kinds for width in (widths if fused else [None])]
    points = itertools.product(worlds, jobs, dtypes, vocabularies, tokens, ignored)
    works = [
        Work(count, vocab, dtype, world, width, computes, part)
        for world, (width, computes), dtype, vocab, count, part in points
    ]

    out, rows = terminal.console(), list[Row]()
    try:
        for found in sweep.Sweep(entrants, settings, arguments.repeats, arguments.threads).run(works):
            rows += found
            output.show(found, out)
    finally:  # what was measured before an interruption is kept
        if rows and arguments.json:
            versions = {e.implementation.name: e.implementation.version for e in entrants if e.implementation.version}
            method = {"libraries": versions, "repeats": arguments.repeats, "threads": arguments.threads}
            files.write(arguments.json, output.dumps(rows, environment.machine() | method))
        if rows and arguments.plot:
            files.write(arguments.plot, output.plot(rows))
    ours = [row for row in rows if not row.peer]
    if any(row.status in ("wrong", "failed") for row in ours):
        return 1
    if never := {row.implementation for row in ours} - {row.implementation for row in ours if row.total}:
        raise UsageError(f"nothing was measured of {', '.join(sorted(never))}")
    return 0


def _parts(given: str) -> list[float]:
    with contextlib.suppress(ValueError):
        parts = [float(word) for word in given.replace(",", " ").split()]
        if parts and all(0 <= part < 1 for part in parts):
            return parts
    raise UsageError(
        f"--ignored takes numbers from 0 to below 1 with commas between them, such as 0,0.75; got {given!r}"
    )


def _sizes(flag: str, given: str) -> list[int]:
    words = given.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 and word[0] != "0" for word in words):
        raise UsageError(
            f"{flag} takes positive whole numbers with commas between them, such as 256,1024; got {given!r}"
        )
    return [int(word) for word in words]
