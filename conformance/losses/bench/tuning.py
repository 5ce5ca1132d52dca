"""``conformance bench --tune``: times the Triton kernels of ``impls`` with each tile, and records the fastest.

A tile is a launch configuration: block size, warps and stages. Compiling takes far longer than timing. So several
processes first fill Triton's cache, and then one, with the GPU to itself, times the tiles that were compiled in time.
A kernel is timed in one dtype and set of options only, so its fastest tile is then launched with all the others.
"""

import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from conformance.core.errors import UsageError
from conformance.engine.environment import machine
from conformance.losses.bench import tile_trials
from conformance.losses.bench.tile_trials import Trial
from conformance.report import outputs
from impls.kernels import backends, tiles
from impls.kernels.tiles import Tile

T = TypeVar("T")

MARGIN = 1.02  # a tile must be this much faster than the default to replace it, so that noise changes nothing
COMPILING, TIMING = 0.4, 0.6  # the fractions of the time limit by which each must end
MOST_COMPILERS = 12  # each holds a CUDA context


def tune(device: torch.device, out: Path | None, seconds: float, say: Callable[[str], None]) -> Path:
    """Time tiles for up to about ``seconds``, and write each kernel's best to ``out``, or where ``impls`` looks.

    On a CPU this is a rehearsal in Triton's interpreter, whose times say nothing of a GPU.
    """
    is_rehearsal = device.type == "cpu"
    if not backends.HAS_TRITON:
        raise UsageError("--tune times Triton kernels, and Triton is not installed: pip install triton")
    if is_rehearsal and out is None:
        raise UsageError("--tune needs a GPU. To rehearse it on a CPU, name a file for the table: --tune FILE")
    out = out or tiles.FOLDER / f"{tiles.architecture(device)}.json"
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise UsageError(
            f"cannot write {out}: name another file with --tune FILE, and use it with {tiles.VARIABLE}=FILE"
        )
    outputs.check(out, outputs.TILES)

    defaults, began = tiles.read(tiles.FOLDER / "default.json"), time.monotonic()
    planned = _trials(defaults, device, 2 if is_rehearsal else None)
    compilers = min(MOST_COMPILERS, len(os.sched_getaffinity(0)))
    built = dict(_in_processes(tile_trials.build_one, planned, compilers, began + COMPILING * seconds))
    for trial, fault in built.items():
        if fault:
            say(f"{trial.kernel}: left out {trial.tile}, {fault}")
    usable = [trial for trial, fault in built.items() if not fault]
    times = dict(_in_processes(tile_trials.measure, usable, 1, began + TIMING * seconds))
    if wrong := [trial for trial, taken in times.items() if math.isnan(taken)]:
        raise RuntimeError(f"{wrong[0].kernel} gives other results with {wrong[0].tile} than with its default tile")

    times = launchable(times, lambda trials: _in_processes(tile_trials.build, trials, compilers, began + seconds), say)
    best = {name: choose(name, default, times, say) for name, default in defaults.items()}
    if untried := [name for name, tile in best.items() if tile is None]:
        raise UsageError(
            f"{seconds:g} seconds were too few to compare two tiles of {untried[0]}: set --tune-seconds to 100 or more"
        )
    where = "a CPU, as a rehearsal: not for use"
    if not is_rehearsal:
        versions = machine()
        where = f"{torch.cuda.get_device_name(device)}, torch {versions['torch']}, Triton {versions['triton']}"
    outputs.check(out, outputs.TILES)  # a file may have appeared during the sweep
    tiles.write(out, {name: tile for name, tile in best.items() if tile}, where)
    say(f"timed {len(times)} of {len(planned)} tiles on {where}; wrote {out}")
    return out


def _trials(defaults: dict[str, Tile], device: torch.device, most: int | None) -> list[Trial]:
    """List the (kernel, tile) trials, with at most ``most`` tiles for each kernel.

    The kernels take turns, each starting from its default tile and the nearest ones, so that a run which is cut short
    has covered all kernels equally.
    """
    grid = itertools.starmap(Tile, itertools.product((2048, 4096, 8192, 16384), (4, 8, 16), (1, 3)))
    fitting = [tile for tile in grid if tile.is_valid() and tile.block <= 64 * tile.threads]

    def nearest_first(default: Tile) -> list[Tile]:
        return sorted({default, *fitting}, key=lambda tile: (math.dist(_log(tile), _log(default)), tile))[:most]

    turns = itertools.zip_longest(*map(nearest_first, defaults.values()))
    return [
        Trial(name, tile, default, device)
        for turn in turns
        for (name, default), tile in zip(defaults.items(), turn, strict=True)
        if tile
    ]


def _log(tile: Tile) -> list[float]:
    return [math.log2(each) for each in tile]


def _in_processes(
    work: Callable[[Trial], T], trials: list[Trial], processes: int, deadline: float
) -> Iterator[tuple[Trial, T]]:
    """Yield the trials' results as they finish, until the deadline. The trials start in order."""
    if not trials or time.monotonic() >= deadline:
        return
    context = multiprocessing.get_context("spawn")
    with (
        context.Pool(processes, tile_trials.start, (trials[0].device,)) as pool,
        contextlib.suppress(multiprocessing.TimeoutError),
    ):
        results = pool.imap_unordered(functools.partial(_beside_its_trial, work), trials)
        for _ in trials:
            yield results.next(max(0, deadline - time.monotonic()))


def _beside_its_trial(work: Callable[[Trial], T], trial: Trial) -> tuple[Trial, T]:
    return trial, work(trial)


def launchable(
    times: dict[Trial, float],
    build: Callable[[list[Trial]], Iterable[tuple[Trial, str | None]]],
    say: Callable[[str], None],
) -> dict[Trial, float]:
    """Return ``times`` with infinity for each winning tile that does not launch in all dtypes and options, or in time.

    ``build`` launches as many trials as it has time for, and yields each with its error message, or None.
    """
    times, proven = dict(times), set[Trial]()
    defaults = {trial.kernel: trial.default for trial in times}
    while True:
        chosen = {kernel: choose(kernel, default, times, lambda line: None) for kernel, default in defaults.items()}
        winners = [trial for trial in times if trial.tile == chosen[trial.kernel] and trial.tile != trial.default]
        unproven = [trial for trial in winners if trial not in proven]
        if not unproven:
            return times
        faults = dict(build(unproven))
        for trial in unproven:
            fault = faults.get(trial, "as the time ran out before all of its kernels were launched")
            if fault is None:
                proven.add(trial)
            else:
                say(f"{trial.kernel}: left out {trial.tile}, {fault}")
                times[trial] = math.inf


def choose(kernel: str, default: Tile, times: dict[Trial, float], say: Callable[[str], None]) -> Tile | None:
    """Return the kernel's fastest launch configuration in ``times``, if it beats ``default`` by ``MARGIN``.

    Otherwise returns ``default``; or None, unless the default and at least one other were timed.
    """
    own = {trial.tile: taken for trial, taken in times.items() if trial.kernel == kernel}
    if default not in own or len(own) < 2:
        return None
    fastest = min(own, key=own.__getitem__)
    best = fastest if own[fastest] * MARGIN < own[default] else default
    say(f"{kernel}: {best}, {own[default] / own[best]:.2f} x as fast as the default, of {len(own)} tiles")
    return best
