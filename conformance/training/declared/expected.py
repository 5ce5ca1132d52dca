"""The right loss and gradients of a step, and their tolerances.

The user may bring any model, so rounding errors are measured: the fp64 reference is rerun in the dtype under test. With
``reference="self"``, the trainer is rerun on weights that differ by one rounding. With ``e`` the largest change that
the rerun makes in a parameter's gradient ``g``, and ``u`` the roundoff, each element of ``g`` may err by

    fp32:  16 e + 256 u max|g| + 16 u (the largest element of any gradient)        u = 2^-24
    bf16:   3 e +   4 u max|g| +  u/16 (the same)                                  u = 2^-8

The last term is for a gradient that is 0 but for cancellation, such as that of an attention key's bias.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.training.declared.capture import Gradients
from conformance.training.declared.reference import Runs
from conformance.training.declared.stepping import StepResult
from conformance.training.recorder.plan import ROUNDOFFS

_MULTIPLES = {"fp32": (16, 256, 16), "bf16": (3, 4, 1 / 16)}
LOOSEST = 0.2  # of the largest gradient. A case whose tolerance is looser is not judged, since it could hardly fail.


class NoReference(Exception):
    """The reference gradient is unfit for comparison, for example because it is 0. The message says why."""


class Unrepeatable(NoReference):
    """The reference step is random, as with dropout, so no case of this trainer can be judged."""


@dataclass(frozen=True)
class Expected:
    """The reference loss and gradients of a training step, with an absolute tolerance for each."""

    loss: float | None
    loss_tolerance: float
    gradients: Gradients  # in fp64; None for a parameter that gets none
    tolerances: dict[str, float]
    checksum: int

    def errors(self, gradients: Gradients, right: Gradients | None = None, factor: float = 1.0) -> dict[str, float]:
        """Return, by parameter name, ``max|gradients / factor - right|`` divided by that parameter's tolerance.

        ``right`` defaults to the reference gradients. A missing gradient counts as 0, and a NaN as an infinite error.
        """
        right = self.gradients if right is None else right
        return {
            name: largest(dense(gradients.get(name)) / factor - dense(right.get(name))) / tolerance
            for name, tolerance in self.tolerances.items()
        }


def from_runs(runs: Runs, dtype: str, of_self: bool) -> Expected:
    """Return a step's reference loss and gradients, with tolerances from the rounding error measured in ``runs``.

    ``of_self`` says that the trainer is its own reference, which changes only the messages. Raises ``NoReference`` if
    the gradient is 0, not finite, not repeatable or too sensitive to rounding.
    """
    who = "the trainer, on one rank with one micro-batch," if of_self else "the reference"
    right = {name: None if each is None else each.double() for name, each in runs.exact.gradients.items()}
    sizes = {name: largest(dense(each)) for name, each in right.items()}
    top = max(sizes, key=sizes.__getitem__)
    if not 0 < sizes[top] < math.inf:
        raise NoReference(f"{who} gives {'a gradient that is not finite' if sizes[top] else 'a gradient of 0'} here")

    of_noise, of_own, of_any = _MULTIPLES[dtype]
    floors = {name: ROUNDOFFS[dtype] * (of_own * size + of_any * sizes[top]) for name, size in sizes.items()}
    _check_repeatable(*runs.repeats, floors, sizes[top], who)
    noise = {name: largest(dense(runs.rounded.gradients.get(name)) - dense(each)) for name, each in right.items()}
    tolerances = {name: of_noise * noise[name] + floors[name] for name in right}
    if not tolerances[top] <= LOOSEST * sizes[top] or not all(map(math.isfinite, tolerances.values())):
        raise NoReference(f"{who} is so sensitive to rounding in {dtype} that a wrong gradient could pass here")

    loss, rounded = (None if each.loss is None else float(each.loss) for each in (runs.exact, runs.rounded))
    loss_tolerance = math.nan
    if loss is not None and rounded is not None:  # a loss near 0 is a difference of terms near 1, as in GRPO
        loss_tolerance = of_noise * abs(rounded - loss) + of_own / 2 * ROUNDOFFS[dtype] * max(abs(loss), 1)
    return Expected(loss, loss_tolerance, right, tolerances, runs.exact.checksum)


def _check_repeatable(first: StepResult, second: StepResult, floors: dict[str, float], top: float, who: str) -> None:
    """Raise ``Unrepeatable`` if the model is random, or two runs' gradients differ by over 4 x ``floors``."""
    advice = "so the split cannot be judged. Turn dropout off, and seed any shuffling or sampling"
    if second.is_random:
        raise Unrepeatable(f"the model draws random numbers in its forward, as dropout does, {advice}")
    for name, floor in floors.items():
        if (gap := largest(dense(first.gradients.get(name)) - dense(second.gradients.get(name)))) > 4 * floor:
            raise Unrepeatable(
                f"{who} differs between two equal runs, {advice}\n"
                f"the gradients of {name} differ by {gap / top:.2g} of the largest gradient"
            )


def dense(gradient: Tensor | None) -> Tensor:
    """Return the gradient in fp64, or a 0 that broadcasts in place of a missing one."""
    return torch.zeros((), dtype=torch.float64) if gradient is None else gradient.double()


def largest(tensor: Tensor) -> float:
    """Return the largest magnitude, with a NaN as infinity."""
    return float(tensor.abs().nan_to_num(math.inf, math.inf).max()) if tensor.numel() else 0.0
