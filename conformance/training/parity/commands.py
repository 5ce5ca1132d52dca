"""Running one command under the recorder, until it ends, has taken enough steps, or hangs."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance.core.severities import Severity
from conformance.ranks.processes import descendants
from conformance.training import recorder
from conformance.training.judge import Undecided
from conformance.training.parity import keeper
from conformance.training.recorder import cpu, records, steps, store
from conformance.training.recorder.plan import ENOUGH, LARGE, NOTICES, REFUSED, REJECTS_LARGE, VARIABLE, Plan
from conformance.training.recorder.steps import Step

Progress = Callable[[str, int], None]  # is given a run's name, and the number of steps that it has taken
_BOOT = Path(recorder.__file__).parent / "boot"
_GRACE = 30.0  # seconds for the other ranks to reach the step at which one has stopped
_LINES_SHOWN = 30


@dataclass(frozen=True)
class Run:
    """A command that has run."""

    command: str
    folder: Path  # of its steps and tensors
    steps: list[Step]
    output: str
    is_cut: bool  # whether it was ended because it went on to a step beyond the last
    stand_ins: tuple[str, ...] = ()  # for a GPU, which it used
    met_large_gradient: bool = False  # and did not hang
    failure: str = ""  # how it ended, if not well
    severity: Severity = "wrong"  # of that failure
    kind: str = "crash"  # of that failure

    @property
    def last_words(self) -> str:
        """The end of its output. Under torchrun that is the first traceback of a rank, and not the summary after it."""
        lines = [line for line in self.output.splitlines() if line.strip()]
        if any("ChildFailedError" in line for line in lines):
            lines = list(itertools.takewhile(lambda line: "failed (exitcode: " not in line, lines))
            marks = (line.partition(" ")[0] for line in lines if re.match(r"\[rank\d+\]: Traceback", line))
            first = next(marks, "")
            lines = [line for line in lines if line.startswith(first)]
        shown = [f"| {line[:500]}" for line in lines[-_LINES_SHOWN:]]
        return "\n".join(["its output ends with:", *shown]) if shown else "it printed nothing"

    @property
    def length(self) -> str:
        return f"{'more than ' * self.is_cut}{len(self.steps)} step(s)"


@dataclass(frozen=True)
class Runner:
    scratch: Path  # a temporary folder for all runs
    timeout: float  # for each step
    progress: Progress
    on_cpu: bool = False  # whether the commands get stand-ins for a GPU

    def run(self, name: str, command: str, plan: Plan) -> Run:
        """Run ``command``, with a new folder for its steps. Raises ``Undecided`` if it cannot be recorded."""
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        folder, output = home / "recorded", home / "output"
        for needed in (records.FOLDER, store.FOLDER, NOTICES):
            (folder / needed).mkdir(parents=True)
        environment = self.environment(home) | {VARIABLE: json.dumps(vars(replace(plan, folder=str(folder))))}
        job = {"command": command, "environment": environment, "output": str(output), "scratch": str(self.scratch)}
        self.progress(name, 0)
        process = subprocess.Popen(
            [sys.executable, "-IS", keeper.__file__, descendants.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            assert process.stdin
            process.stdin.write(f"{json.dumps(job)}\n".encode())
            process.stdin.flush()
            has_hung = self._wait(name, process, folder)
        finally:
            code = process.communicate(b"stop\n")[0]
        shutil.rmtree(home / "run", ignore_errors=True)
        notices = _notices(folder)
        if REFUSED in notices:
            raise Undecided(f"the {name} cannot be recorded: {notices[REFUSED][0]['text']}")
        if not code:
            raise Undecided(f"the process that ran the {name} was itself ended, with code {process.returncode}")
        taken = steps.read(folder, plan.follow)
        run = Run(command, folder, taken, output.read_text("utf-8", "replace"), ENOUGH in notices, cpu.used(home))
        if has_hung:
            failure = f"took no step for {self.timeout:g} s, and was ended; --timeout allows more"
            return replace(run, failure=failure, kind="hang")
        run = _with_exit_code(replace(run, met_large_gradient=LARGE in notices), json.loads(code))
        if run.failure and (what := cpu.lacking(run.output, self.on_cpu)):
            raise Undecided(f"the {name} needs a GPU for {what}\n{cpu.advice(what, self.on_cpu)}\n{run.last_words}")
        return run

    def environment(self, home: Path) -> dict[str, str]:
        """Return the variables of a run in the folder ``home``, but for the recorder's plan."""
        (home / "run").mkdir()
        return {
            **os.environ,
            **(cpu.environment(home) if self.on_cpu else {}),
            "XENT_RUN_DIR": str(home / "run"),
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH")))),
            "PYTHONUNBUFFERED": "1",  # so that a command which is ended has printed everything
        }

    def _wait(self, name: str, process: subprocess.Popen[bytes], folder: Path) -> bool:
        """Wait until the command has ended, or should be ended. Return whether it hangs."""
        taken, deadline = 0, time.monotonic() + self.timeout
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
            notices, now = _notices(folder), time.monotonic()
            for number in range(taken + 1, records.last_step(folder) + 1):
                taken, deadline = number, now + self.timeout
                self.progress(name, number)
            waiting = notices.get(ENOUGH, [])
            if waiting:
                deadline = min(deadline, now + _GRACE)
            is_enough = bool(waiting) and (len(waiting) >= waiting[0]["ranks"] or now > deadline)
            if is_enough or process.returncode is not None or REFUSED in notices or REJECTS_LARGE in notices:
                return False
            if now > deadline:
                return True


def discard(run: Run) -> None:
    shutil.rmtree(run.folder)


def _with_exit_code(run: Run, code: int | None) -> Run:
    """Return the run with its failure, if it has one. The code is None if the runner ended it."""
    if not code:
        return run
    signal = -code if code < 0 else code - 128
    if 0 < signal < 65:
        return replace(run, failure=f"was killed by signal {signal}")
    return replace(run, failure=f"exited with code {code}", severity="refuses")


def _notices(folder: Path) -> dict[str, list[dict[str, Any]]]:
    by_kind: dict[str, list[dict[str, Any]]] = {}
    for path in sorted((folder / NOTICES).glob("*.json")):
        notice = json.loads(path.read_bytes())
        by_kind.setdefault(notice["kind"], []).append(notice)
    return by_kind
