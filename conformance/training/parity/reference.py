"""Recording the reference: running it, making sure that it is fit to judge by, and measuring its noise."""

import math
from dataclasses import dataclass, replace

from conformance.training.judge import Undecided, noise
from conformance.training.judge.checks import weights_disagree
from conformance.training.judge.noise import Changes, Noise
from conformance.training.judge.rows import Rows
from conformance.training.parity import checks, commands
from conformance.training.parity.commands import Run, Runner
from conformance.training.recorder import shards
from conformance.training.recorder.plan import KNOWN_SHARDS, ROUNDOFFS, Plan, one_rounding

_UNREPEATABLE = "Seed whatever it samples, and keep it from resuming by having it write to $XENT_RUN_DIR"


@dataclass(frozen=True)
class Reference:
    run: Run
    noise: Noise


def record(runner: Runner, command: str, steps: int) -> Reference:
    plan = Plan(steps, tests_clip=steps > 1)
    run = runner.run("reference", command, plan)
    if run.met_large_gradient and len(run.steps) < 2:
        # With one step, a clip that takes effect would hide a factor. And some scripts reject a large gradient.
        commands.discard(run)
        run = runner.run("reference, with no large gradient", command, replace(plan, tests_clip=False))
    if run.failure:
        raise Undecided(f"after {run.length}, the reference {run.failure}\n{run.last_words}")
    require_steps(run, "reference")
    _require_fit(run)
    return Reference(run, measure_noise(runner, "reference", run, following(run)))


def following(reference: Run) -> Plan:
    return Plan(len(reference.steps), follow=str(reference.folder))


def require_steps(run: Run, who: str) -> None:
    """Raise ``Undecided`` unless every rank of a run that ended well has taken a step."""
    if not run.steps:
        raise Undecided(
            f"the {who} took no step that was seen. It must step a torch.optim.Optimizer, in a Python that inherits "
            f"this environment: if it sets PYTHONPATH, add to it, as in PYTHONPATH=src:$PYTHONPATH\n{run.last_words}"
        )
    idle = set(run.steps[0].absent).intersection(*(step.absent for step in run.steps))
    if idle:
        raise Undecided(
            f"rank {min(idle)} of the {who} took no step that was seen. All ranks must train, on this machine"
        )


def _require_fit(run: Run) -> None:
    has_gradient = False
    for step in run.steps:
        if step.absent:
            raise Undecided(f"rank {step.absent[0]} of the reference does not take step {step.number}")
        for name in step.parameters:
            gradient = step.tensor(name, "gradient")
            for copies in gradient.regions if gradient else ():
                size = shards.norm(gradient.values(copies[0]))  # type: ignore[union-attr]
                has_gradient |= size > 0
                if not math.isfinite(size):
                    raise Undecided(
                        f"the reference's gradient of {name} has a NaN or an infinity in step {step.number}"
                    )
        if differing := weights_disagree(run.steps, step.number):
            raise Undecided(
                f"the reference's own ranks disagree in step {step.number}: {differing.message}\n"
                f"A shard {KNOWN_SHARDS}. To judge these ranks, make them the candidate, against one process"
            )
    if not has_gradient:
        raise Undecided("the reference's gradient is 0 in every step, so nothing can be compared")


def measure_noise(runner: Runner, who: str, run: Run, plan: Plan) -> Noise:
    """Run a command again on weights that differ by one rounding, and if that changes much, once more on the same ones.

    That last run tells randomness from sensitivity. Below fp32 it also measures the noise of the backward alone.
    """
    precision = max((step.coarsest_precision for step in run.steps), key=ROUNDOFFS.__getitem__)
    rounding = one_rounding(precision)
    rounded = runner.run(f"{who}, measuring the tolerance", run.command, replace(plan, weight_rounding=rounding))
    of_weights, of_backward = _changes(rounded, run, who), None
    if max(of_weights.total, *of_weights.update.values()) > noise.REPEATABLE_IN_FP32 or precision != "fp32":
        is_narrow = precision != "fp32"
        repeat = runner.run(f"{who}, once more", run.command, replace(plan, loss_rounding=2 * rounding * is_narrow))
        again = _changes(repeat, run, who, is_rescaled=is_narrow)
        if what := noise.beyond_rounding(again, precision):
            raise Undecided(f"the {who} differs between two equal runs: {what}. {_UNREPEATABLE}")
        of_backward = again if is_narrow else None
    return Noise(precision, of_weights, of_backward, [run.output, rounded.output])


def _changes(repeat: Run, run: Run, who: str, is_rescaled: bool = False) -> Changes:
    """Measure a repeat, and delete it. Raises ``Undecided`` if it took other steps or read other data."""
    differs = f"the {who} differs between two runs"
    if repeat.failure:
        raise Undecided(f"{differs}: the second {repeat.failure}. {_UNREPEATABLE}\n{repeat.last_words}")
    if checks.completes(repeat, run).status != "passed":
        raise Undecided(f"{differs}: the first takes {run.length}, and the second {repeat.length}. {_UNREPEATABLE}")
    rows = Rows(run.steps, repeat.steps)
    for got, right in zip(repeat.steps, run.steps, strict=True):
        if rows.compare(got, right):
            raise Undecided(f"{differs}: they read different data in step {right.number}. {_UNREPEATABLE}")
    changes = noise.measure(repeat.steps, run.steps, is_rescaled)
    commands.discard(repeat)
    return changes
