"""Print what `conformance parity` costs, on transformers' ``Trainer``; exit 1 if a figure falls short.

python -m tests.measure.parity_cost

It downloads distilgpt2, and needs about 15 GB of temporary disk. Run it on an idle machine.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from conformance.report.report import Report
from conformance.training.parity import commands, procedure, recordings
from conformance.training.parity.request import Request
from conformance.training.recorder.plan import Plan
from tests.conftest import ROOT

SCRIPT = f"{sys.executable} {ROOT}/tests/corpus/runs/hf_trainer.py --out $XENT_RUN_DIR"
ROUNDS = 2
SIZES = (1, 288), (17, 768)  # the layers and width of two models, one with ten times the parameters


def quiet(*progress):
    pass


def timed(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return time.monotonic() - began


def bare(command):
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run(command, shell=True, check=True, capture_output=True, env=os.environ | {"XENT_RUN_DIR": folder})
        return time.monotonic() - began


def recorded(command):
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        run = commands.Runner(Path(folder), 600, quiet).run("run", command, Plan(5))
        assert len(run.steps) == 5, run.output
        return time.monotonic() - began


def slowdown(words):
    command = f"{SCRIPT} --words {words}"
    rounds = [(bare(command), recorded(command)) for _ in range(ROUNDS)]
    alone, watched = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"rows of up to {words} words: {alone:.1f} s bare, {watched:.1f} s recorded: {watched / alone:.2f} x",
        flush=True,
    )
    return watched / alone


def resident():
    """This process's memory in bytes, with the parts of files that it has mapped and read."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def verdict(command):
    """Record a command and hold its split to that. Return the parameters, seconds, bytes on disk and judge's bytes."""
    report, readings, is_done = Report(), [resident()], threading.Event()

    def watch():
        while not is_done.wait(0.005):
            readings.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "golden")
        seconds = timed(procedure.record, folder, command, Request(), quiet)
        seconds += timed(procedure.compare, folder, f"{command} --batch 4 --accumulate 2", Request(), report, quiet)
        is_done.set()
        assert report.ok, str(report)
        files = [path.stat().st_size for path in folder.glob("tensors/*")]
        shapes = [held[0].shape for held in recordings.load(folder).run.steps[0].parameters.values()]
    count, memory = sum(map(math.prod, shapes)), max(readings) - readings[0]
    print(
        f"{count / 1e6:.0f}M parameters: a verdict in {seconds:.0f} s, and a recording of {sum(files) / 1e9:.2f} GB. "
        f"The judge adds {memory / 1e6:.0f} MB, {memory / max(files):.1f} x the largest tensor",
        flush=True,
    )
    return count, seconds, sum(files), memory / max(files)


def main():
    slowdown(24)  # with almost nothing to compute, for the worst case
    ratio = slowdown(128)
    verdict(SCRIPT)
    small, large = (verdict(f"{SCRIPT} --layers {layers} --width {width}") for layers, width in SIZES)
    parameters, seconds, disk = (round(large[index] / small[index], 1) for index in range(3))
    print(f"{parameters:.1f} x the parameters: {seconds:.1f} x the time, and {disk:.1f} x the disk")
    return ratio > 1.5 or max(seconds, disk) > parameters or large[3] > 5


if __name__ == "__main__":
    sys.exit(main())
