"""``conformance bench``: times losses beside their peers, the other implementations that compute the same thing."""

import contextlib
import itertools
import math
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli.commands import settings_from
from conformance.core.declaration import DTYPES
from conformance.core.errors import UsageError, suggest
from conformance.core.settings import Settings
from conformance.losses.bench.model import Row, Work
from conformance.report import files, outputs, terminal

if TYPE_CHECKING:
    from conformance.losses.bench.sweep import Entrant

VOCABULARIES = "32000,50257,128256,262144"
TUNE_SECONDS = 300.0


def bench(arguments: Namespace) -> int:
    """Run the benchmark. Return 1 if a named implementation is wrong or fails, and otherwise 0.

    Raises ``UsageError`` if a named implementation could not be measured on any workload.
    """
    settings = settings_from(arguments)
    if arguments.tune is not None:
        return _tune(arguments, settings)
    if arguments.tune_seconds is not None:
        raise UsageError("--tune-seconds needs --tune")
    widths, shapes = _sizes("--width", arguments.width), _shapes(arguments)
    vocabularies = _sizes("--vocab", VOCABULARIES if arguments.vocab is None else arguments.vocab)
    tokens = arguments.tokens and _sizes("--tokens", arguments.tokens)
    ignored = _numbers("--ignored", arguments.ignored, 1, "from 0 to below 1", "0,0.75")
    softcaps = _numbers("--softcap", arguments.softcap, math.inf, "of 0 or more", "0,30")
    sampled = [] if arguments.candidates is None else _sizes("--candidates", arguments.candidates)
    dtypes = arguments.dtypes.replace(",", " ").split() or [""]
    for dtype in set(dtypes) - set(DTYPES):
        raise UsageError(f"unknown dtype {dtype!r}{suggest(dtype, DTYPES)}")
    if min(arguments.repeats, arguments.threads) < 1:
        raise UsageError("--repeats and --threads must be at least 1")
    outputs.check_distinct(arguments.json, arguments.plot)
    for path in filter(None, (arguments.json, arguments.plot)):
        outputs.check(path, outputs.JSON_BENCHMARK)

    from conformance.engine import environment
    from conformance.losses.bench import output, sweep, workload
    from conformance.ranks.processes.placement import gpu_count

    gpus = gpu_count() if settings.device != "cpu" else 0
    worlds = settings.world_sizes or [size for size in (1, 2) if size <= (gpus or os.cpu_count() or 1)]
    tokens = tokens or ([1024, 8192] if gpus else [16, 128])
    shapes = shapes or [(count, vocab) for vocab in vocabularies for count in tokens]
    entrants = entrants_of(arguments.implementations, not arguments.no_peers, bool(sampled))
    for each in (e for e in entrants if sampled and not e.peer and e.computes != workload.SAMPLED):
        raise UsageError(f"--candidates is for losses that declare candidates, and {each.implementation.name} does not")
    kinds = sorted({(entrant.computes, entrant.fused) for entrant in entrants if not entrant.peer})
    if any(softcaps) and all(computes != "cross_entropy" for computes, _ in kinds):
        raise UsageError("--softcap is for the cross-entropies, and none is named")
    jobs = [
        (width, computes, softcap or None)
        for computes, fused in kinds
        for width in (widths if fused else [None])
        for softcap in (softcaps if computes == "cross_entropy" else [0])
    ]
    points = itertools.product(worlds, jobs, dtypes, shapes, ignored, sampled or [0])
    works = [
        Work(count, vocab, dtype, world, width, computes, part, softcap, k or None)
        for world, (width, computes, softcap), dtype, (count, vocab), part, k in points
    ]

    out, rows = terminal.console(), list[Row]()
    timed = [entrant.implementation for entrant in entrants]
    method = environment.machine() | {"libraries": environment.libraries(timed)}
    method |= {"repeats": arguments.repeats, "threads": arguments.threads}

    def save(is_last: bool) -> None:
        """Write the figures so far, so that a killed run keeps them. A pipe is written only once, at the end."""
        for path, kind, render in (
            (arguments.json, outputs.JSON_BENCHMARK, lambda: output.dumps(rows, method)),
            (arguments.plot, outputs.PLOT, lambda: output.plot(rows)),
        ):
            if rows and path and (is_last or files.is_regular(path) or not Path(path).exists()):
                outputs.write(path, render(), kind)

    try:
        for found in sweep.Sweep(entrants, settings, arguments.repeats, arguments.threads).run(works):
            rows += found
            save(is_last=False)
            output.show(found, out)
    finally:
        save(is_last=True)
    ours = [row for row in rows if not row.peer]
    if any(row.status in ("wrong", "failed") for row in ours):
        return 1
    never = {row.implementation for row in ours} - {row.implementation for row in ours if row.total}
    if never:
        raise UsageError(f"nothing was measured for {', '.join(sorted(never))}; the reasons are printed above")
    return 0


def entrants_of(requests: list[str], with_peers: bool, with_candidates: bool = False) -> "list[Entrant]":
    """Load the requested losses, by default one of ``impls``. ``with_peers`` adds PyTorch's and other libraries'."""
    from conformance import adapters, wings
    from conformance.losses.bench import sweep, workload
    from conformance.losses.subject import LossSubject

    requests = requests or ["impls-log-probs" if with_candidates else "impls-vocab"]
    named = wings.only_losses(wings.load(requests, Settings(), infer=False), "bench")
    installed = [entry.name for entry in adapters.listed() if entry.version and not entry.name.startswith("impls")]
    modules = ["sampled_peers"] if with_candidates else ["peers", *(["liger_peers"] if "liger" in installed else [])]
    peers = [f"conformance.losses.bench.{module}" for module in modules] + installed
    loaded = wings.load(peers, Settings(), problems=[], infer=False) if with_peers else []
    taken = {loss.implementation.reference for loss in named}
    others = [loss for loss in loaded if isinstance(loss, LossSubject) and loss.implementation.reference not in taken]
    return [
        sweep.Entrant(loss.implementation, loss not in named, workload.computes(loss.declaration, with_candidates))
        for loss in named + others
    ]


def _tune(arguments: Namespace, settings: Settings) -> int:
    if arguments.implementations or arguments.json or arguments.plot:
        raise UsageError("--tune sweeps the kernels of impls and times nothing else: leave out IMPL, --json and --plot")
    seconds = TUNE_SECONDS if arguments.tune_seconds is None else arguments.tune_seconds
    if not 0 < seconds < math.inf:
        raise UsageError(f"--tune-seconds must be positive and finite, got {seconds:g}")
    file = Path(arguments.tune) if arguments.tune else None
    if file and file.suffix != ".json":  # as in `--tune impls-vocab`
        raise UsageError(f"--tune takes the name of a .json file to write, or nothing; got {arguments.tune!r}")

    import torch

    from conformance.losses.bench import tuning
    from conformance.ranks.processes.local import LocalHost
    from conformance.ranks.processes.placement import gpu_count

    host, on_gpu = LocalHost(settings), settings.device != "cpu" and gpu_count() > 0
    out = terminal.console()
    with host.gpu(None) if on_gpu else contextlib.nullcontext("cpu") as device:  # leased, so nothing else is timed too
        tuning.tune(torch.device(device), file, seconds, lambda line: terminal.say(out, line))
    return 0


def _numbers(flag: str, given: str, below: float, which: str, example: str) -> list[float]:
    """Parse a flag's list of numbers in [0, ``below``). ``which`` and ``example`` go in the error message."""
    with contextlib.suppress(ValueError):
        numbers = [float(word) for word in given.replace(",", " ").split()]
        if numbers and all(0 <= number < below for number in numbers):
            return numbers
    raise UsageError(f"{flag} takes numbers {which} with commas between them, such as {example}; got {given!r}")


def _shapes(arguments: Namespace) -> list[tuple[int, int]]:
    """Read ``--shapes`` as pairs of tokens and classes. There are none if it was not given."""
    if arguments.shapes is None:
        return []
    if arguments.tokens is not None or arguments.vocab is not None:
        raise UsageError("--shapes takes the place of --tokens and --vocab: pass one or the other")
    pairs = [re.fullmatch("([1-9][0-9]*)x([1-9][0-9]*)", word) for word in arguments.shapes.replace(",", " ").split()]
    if not pairs or not all(pairs):
        raise UsageError(f"--shapes takes tokens x vocabulary, such as 8192x128256,128x50257; got {arguments.shapes!r}")
    return [(int(pair[1]), int(pair[2])) for pair in pairs if pair]


def _sizes(flag: str, given: str) -> list[int]:
    """Parse a flag's list of positive integers."""
    words = given.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 and word[0] != "0" for word in words):
        raise UsageError(
            f"{flag} takes positive whole numbers with commas between them, such as 256,1024; got {given!r}"
        )
    return [int(word) for word in words]
