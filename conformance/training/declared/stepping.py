"""On the ranks: running the trainer's step, and bringing back its loss and its whole gradients."""

import contextlib
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance.core.wording import kind_of
from conformance.engine.scenarios import BaseScenario, RankContext
from conformance.ranks.instruments import frames, global_state
from conformance.ranks.instruments.observation import IN_THE_STEP
from conformance.training.declared import inputs
from conformance.training.declared.batches import Recipe
from conformance.training.declared.capture import Capture, Gradients, Mismatch
from conformance.training.declared.cases import StepCase
from conformance.training.declared.declaration import Trainer
from conformance.training.recorder.plan import ROUNDOFFS

_KEY = "the last step"  # in the rank's cache, from one scenario to the next


@dataclass
class StepResult:
    """The loss and gradients of one training step on one rank, with anything that went wrong in getting them."""

    unusable: str | None = None  # why the model or the batch could not be built
    checksum: int = 0
    line: str = ""  # at which the step returned, or waited in vain for other ranks
    loss: Tensor | float | None = None
    malformed: str | None = None  # what is wrong with the returned loss
    gradients: Gradients = field(default_factory=dict)
    mismatch: str | None = None  # why the trainer's parameters are not the model's
    stepped: bool = False  # whether an optimizer did
    not_handed: list[str] = field(default_factory=list)  # parameters that no optimizer held
    unapplied: list[str] = field(default_factory=list)  # those of them that had a gradient other than 0
    untied: list[tuple[str, str]] = field(default_factory=list)
    never_waited: list[str] = field(default_factory=list)  # the lines that started such collectives
    is_gathered: bool = False  # whether `loss` and `gradients` are filled in
    is_random: bool = False  # whether the model's forward drew random numbers; looked for only with `other_seed`


Results = dict[int, StepResult]  # by rank


class StepContext(RankContext[Trainer, StepCase]):
    def held_part(self, rank_in_group: int) -> tuple[tuple[int, int, int], Tensor | None]:
        mesh = self.case.mesh
        place = dict(zip(mesh, map(int, np.unravel_index(rank_in_group, tuple(mesh.values()))), strict=True))
        classes = self.case.vocab_size // mesh["tp"]
        positions = torch.arange(self.case.positions).chunk(mesh["sp"])[place["sp"]].clone()
        return (place["tp"] * classes, (place["tp"] + 1) * classes, self.case.vocab_size), positions


class StepScenario(BaseScenario):
    context_type = StepContext


def scenarios(recipe: Recipe, micro_batches: int, other_seed: bool = False, nudged: bool = False) -> list[StepScenario]:
    """Return two tasks for the ranks: run one training step, then gather its gradients into a ``StepResult``.

    They are separate so that the suite's gather cannot pair up with a collective of a rank that is still in the step.
    With ``other_seed`` the global generators start from another state. With ``nudged`` every weight is changed by about
    one rounding error.
    """
    step = functools.partial(_step, recipe=recipe, micro_batches=micro_batches, other_seed=other_seed, nudged=nudged)
    return [StepScenario("step", step), StepScenario("gather", _gather, needs_the_same_ranks=True)]


@contextlib.contextmanager
def keeping_global_state(device: torch.device) -> Iterator[None]:
    """Restore torch's random generators and global settings, such as TF32, after a trainer has run in the block."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), global_state.switched(0):
        yield


def _step(context: StepContext, recipe: Recipe, micro_batches: int, other_seed: bool, nudged: bool) -> None:
    """Build the model and batch, run the trainer's step, and keep the loss and gradients for ``_gather``."""
    trainer, rank, device = context.declaration, context.rank, context.shard.device
    result = context.extra = StepResult()
    rank.kept[_KEY] = result, {}, {}
    with keeping_global_state(device):
        try:
            given = inputs.build(trainer, recipe, device)
        except inputs.Unusable as error:
            result.unusable = str(error)
            return
        if nudged:
            _nudge(given.model, 2 * ROUNDOFFS[recipe.dtype])
        if other_seed:
            _notice_randomness(given.model, device, result)
        result.checksum, capture = given.checksum, Capture(given.model)
        keywords = {"micro_batches": micro_batches} if "accumulation" in trainer.supports else {}
        inputs.seed_everything(recipe.seed + 1 + other_seed)
        rank.phase = IN_THE_STEP

        def ended_at(line: str) -> None:
            result.line = rank.tracer.stranded_at if rank.tracer.stranded else line

        with (
            _finding_the_last_line(trainer.function, ended_at),
            rank.tracer.phase(IN_THE_STEP),
            capture.watching_optimizers(),
            inputs.precision(recipe, device),
        ):
            returned = trainer.function(given.model, given.batch, context.shard, **keywords)
    result.never_waited = rank.tracer.pending.abandoned(functional=False)
    has_gradients = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    loss, own = returned if has_gradients else (returned, None)
    if isinstance(loss, numbers.Real) and not isinstance(loss, bool):
        result.loss = float(loss)
    elif not (loss is None or (isinstance(loss, Tensor) and loss.numel() == 1)):
        shape = f" of shape {list(loss.shape)}" if isinstance(loss, Tensor) else ""
        result.malformed = f"returned {kind_of(loss)}{shape}; return one number, None, or (loss, {{name: gradient}})"
    try:
        gradients = capture.gradients(own)
    except Mismatch as error:
        result.mismatch, gradients = str(error), {}
    result.untied = capture.untied() if gradients else []
    if own is None:
        result.stepped, result.not_handed = capture.stepped, capture.not_handed()
        result.unapplied = [name for name in result.not_handed if name in capture.learning]
    held = {"": loss} if isinstance(loss, Tensor) and not result.malformed else {}
    tensors, parameters = held | gradients, capture.parameters()
    if any(isinstance(tensor, DTensor) for tensor in (*tensors.values(), *parameters.values())):
        rank.kept[_KEY] = result, tensors, parameters
    else:  # done at once, since a step that leaves global state changed costs its ranks before they can gather
        _fill_in(result, tensors, parameters)


def _gather(context: StepContext) -> None:
    """Gather the last training step's DTensor loss and gradients, and put CPU copies in ``context.extra``'s result."""
    result, tensors, parameters = context.rank.kept.pop(_KEY)
    context.rank.phase, context.extra = "the gathering of its DTensor gradients", result
    with context.rank.tracer.phase("suite"):
        _fill_in(result, tensors, parameters)


@torch.no_grad()
def _fill_in(result: StepResult, tensors: Gradients, parameters: dict[str, Tensor]) -> None:
    """Put whole CPU copies of ``tensors`` in ``result``: the gradients by name, and the loss under the name ""."""
    for name, tensor in tensors.items():
        parameter = parameters.get(name)
        if tensor is None and isinstance(parameter, DTensor):
            parameter.full_tensor()  # which other ranks, if they have a gradient, are about to gather
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        whole = None if whole is None else whole.detach().to("cpu", copy=True)
        if name:
            result.gradients[name] = whole
        else:
            result.loss = whole
    result.is_gathered = True


def _nudge(model: nn.Module, size: float) -> None:
    """Perturb each floating-point weight in place, by a random relative amount of at most ``size``."""
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(parameter * torch.empty_like(parameter).uniform_(-size, size))


def _notice_randomness(model: nn.Module, device: torch.device, result: StepResult) -> None:
    """Set ``result.is_random`` if a forward of ``model`` advances the generator, as dropout does.

    Two equal runs would not show dropout in a trainer that seeds the generator itself.
    """
    state, before = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state, list[Tensor]()

    @torch.compiler.disable
    def compare(*_: object) -> None:
        result.is_random |= not before.pop().equal(state())

    model.register_forward_pre_hook(torch.compiler.disable(lambda *_: before.append(state())))
    model.register_forward_hook(compare)


@contextlib.contextmanager
def _finding_the_last_line(function: Callable[..., Any], found: Callable[[str], None]) -> Iterator[None]:
    """Call ``found`` with the line at which ``function``, called in the block, returned or raised.

    The profile hook only catches the function's frame, and is removed at once.
    """
    while isinstance(function, functools.partial):
        function = function.func
    code, before = getattr(inspect.unwrap(function), "__code__", None), sys.getprofile()
    caught: list[FrameType] = []

    def catch(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is code:
            caught.append(frame)
            sys.setprofile(before)

    sys.setprofile(catch if code and before is None else before)
    try:
        yield
    finally:
        sys.setprofile(before)
        found(frames.quoted(caught.pop()) if caught else "")
