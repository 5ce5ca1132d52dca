"""Comparing two commands, from the first run to the report.

1. The reference runs, and is recorded.
2. It runs again in lockstep with that recording, on rounded weights, which gives the tolerance.
3. The candidate runs in lockstep with the recording, and each of its steps is judged.
4. If its errors may come from its own rounding, it runs again to show that.
"""

import contextlib
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from conformance.core.errors import UsageError
from conformance.core.wording import listing
from conformance.engine import environment
from conformance.report.model import Results
from conformance.training.judge import Undecided
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.noise import Noise
from conformance.training.judge.rows import Rows
from conformance.training.parity import commands, logged, recordings, reference, verdict
from conformance.training.parity.commands import Progress, Run, Runner
from conformance.training.parity.reference import Reference
from conformance.training.parity.request import DEFAULT_STEPS, Request, checked_command
from conformance.training.recorder.plan import ROUNDOFFS, SAME_NAMES, Plan, one_rounding

_LARGEST_KINK, _NOISIEST_KERNEL = 0.2, 1e-3  # of the gradient's norm
_NOISIEST_FORWARD = 32  # times the tolerance


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The judge works on chunks that fit a cache. More threads would only spin, waiting for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def record(folder: Path, command: str, request: Request, progress: Progress) -> Run:
    """Record ``command`` into ``folder``, whole or not at all. Raises ``UsageError`` if it is no fit reference."""
    checked_command(command, "command")
    with recordings.scratch_for(folder) as scratch:
        runner = Runner(scratch, request.timeout, progress, request.on_cpu)
        made = reference.record(runner, command, request.steps or DEFAULT_STEPS)
        recordings.save(made, folder)
    return made.run


@_one_thread()
def compare(given: str | os.PathLike[str], command: str, request: Request, report: Results, progress: Progress) -> None:
    """Judge the candidate ``command`` against another command or a recording, and fill in ``report``."""
    if os.path.isdir(command):
        raise UsageError(f"{command} is a folder. Only the reference, which comes first, can be a recording")
    checked_command(command, "candidate")
    right = _stored(Path(given), request) if _names_a_folder(given) else None
    with tempfile.TemporaryDirectory(prefix="conformance-") as scratch:
        runner = Runner(Path(scratch).absolute(), request.timeout, progress, request.on_cpu)
        try:
            right = right or reference.record(runner, str(given), request.steps or DEFAULT_STEPS)
            for pattern in request.logged:
                logged.numbers(pattern, right.run.output, "reference")
            comparison = against(right, runner, command, request.steps)
            verdict.fill(report, comparison, request, request.command_line(os.fspath(given), command))
        except Undecided as why:
            report.problems.append(str(why))
    report.environment = (
        environment.machine() | {"tf32": None, "reference": os.fspath(given), "candidate": command} | report.environment
    )
    report.complete = True


def _names_a_folder(given: str | os.PathLike[str]) -> bool:
    """Return whether the reference is meant as a recording: a path, a folder, or one word that ends with a slash."""
    if isinstance(given, os.PathLike):
        return True
    return os.path.isdir(checked_command(given, "reference")) or (given.endswith("/") and " " not in given)


def _stored(folder: Path, request: Request) -> Reference:
    stored = recordings.load(folder)
    if stored.run.is_cut and (request.steps or 0) > len(stored.run.steps):
        raise UsageError(
            f"{folder} has only {len(stored.run.steps)} steps: record it again with --steps {request.steps}"
        )
    if request.steps == 1 and stored.run.steps[0].probe > 1:
        raise UsageError(f"one step of {folder} would hide a constant factor behind the clip: judge at least 2")
    return stored


def against(right: Reference, runner: Runner, command: str, most_steps: int | None = None) -> verdict.Comparison:
    """Run the candidate ``command`` in lockstep with the reference, and again if its errors may be its own rounding."""
    count = min(len(right.run.steps), most_steps or len(right.run.steps))
    plan = replace(reference.following(right.run), steps=count)
    candidate = runner.run("candidate", command, plan)
    if not candidate.failure:
        reference.require_steps(candidate, "candidate")
    noise, steps = right.noise, _evidence(right.run, candidate, right.noise)
    _require_parameters(steps)
    if not candidate.failure:
        if ROUNDOFFS[_main_precision(candidate)] > noise.roundoff or _may_be_noisier(steps):
            noise = reference.measure_noise(runner, "candidate", candidate, plan).with_at_least(noise)
            steps = _evidence(right.run, candidate, noise)
        _excuse_kinks(steps, partial(_judge_again, runner, right.run, command, plan, noise))
    return verdict.Comparison(right.run, candidate, count, noise, noise is not right.noise, steps)


def _judge_again(
    runner: Runner, right: Run, command: str, plan: Plan, noise: Noise, rounding: float
) -> dict[int, bool]:
    """Run the candidate on weights that are changed by ``rounding``. Return whether each step's gradient is right."""
    again = runner.run("candidate, once more", command, replace(plan, weight_rounding=rounding))
    is_right = {step.number: not step.wrong for step in _evidence(right, again, noise)}
    commands.discard(again)
    return is_right


def _evidence(right: Run, candidate: Run, noise: Noise) -> list[Evidence]:
    """Return the evidence of each step, up to the first that one of the candidate's ranks did not take."""
    rows, found = Rows(right.steps, candidate.steps), list[Evidence]()
    for step in candidate.steps:
        if step.absent:
            break
        found.append(Evidence(step.number, right.steps, candidate.steps, noise, rows, found))
    return found


def _main_precision(run: Run) -> str:
    """Return the precision of most of a run's modules. A few that are coarser than the reference's are a fault."""
    calls = sum((Counter(rank.precisions) for step in run.steps for rank in step.ranks), Counter[str]())
    coarsest = max(calls, key=ROUNDOFFS.__getitem__, default="fp32")
    return coarsest if 3 * calls[coarsest] >= calls.total() else calls.most_common(1)[0][0]


def _require_parameters(steps: list[Evidence]) -> None:
    for step in steps:
        trained = [name for name in step.right.parameters if step.right.has_gradient(name)]
        held = {name: step.got.tensor(name, "start") for name in trained}
        lacking = [name for name, weights in held.items() if not (weights and weights.is_whole)]
        if lacking:
            raise Undecided(
                f"the reference trains {listing(lacking)}, and the candidate has no parameter of that name and shape. "
                + SAME_NAMES
            )


def _may_be_noisier(steps: list[Evidence]) -> bool:
    """Return whether an fp32 run's errors are so small that they may come from kernels that sum in another order.

    Its activations must be close too, or a layer that rounds to 16 bits would make the noise that excuses it.
    """
    wrong = [step for step in steps if step.wrong]
    if not wrong or steps[0].noise.precision != "fp32":
        return False
    forward = (gap.relative / wrong[0].tolerance.forward(point) for point, gap in wrong[0].trace.forward.items())
    is_close = max(forward, default=0) <= _NOISIEST_FORWARD
    return is_close and statistics.median_low(step.whole.relative for step in wrong) <= _NOISIEST_KERNEL


def _excuse_kinks(steps: list[Evidence], judge_again: Callable[[float], dict[int, bool]]) -> None:
    """Excuse the few steps of an fp32 run whose small error is a ReLU or a router that fell the other way.

    Weights that differ by one rounding then give the reference's gradient, since one of two opposite changes moves the
    kink back. The same weights give the same error again, which a race would not. In 16 bits there are so many kinks
    that the measured noise includes them.
    """
    wrong = [step for step in steps if step.wrong]
    if not wrong or steps[0].noise.precision != "fp32" or 2 * len(wrong) > len(steps) + 1:
        return
    is_factor = (step.whole.error(step.whole.factor) < step.whole.error() / 4 for step in wrong)
    if any(is_factor) or any(step.data or step.whole.relative > _LARGEST_KINK for step in wrong):
        return
    left = {step.number for step in wrong}
    for sign in (1, -1):
        if left:
            left -= {number for number, is_right in judge_again(sign * one_rounding("fp32")).items() if is_right}
    if not left and judge_again(0.0) == {step.number: not step.wrong for step in steps}:
        for step in wrong:
            step.is_excused = True
