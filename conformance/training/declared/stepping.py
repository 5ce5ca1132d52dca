"""On the ranks: calling the trainer's function under the recorder."""

import contextlib
import ctypes
import functools
import gc
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from conformance.core.wording import kind_of, listing
from conformance.engine.scenarios import BaseScenario, RankContext
from conformance.ranks.instruments import frames, global_state
from conformance.ranks.instruments.observation import IN_THE_STEP
from conformance.training.declared import folders, inputs
from conformance.training.declared.batches import Recipe
from conformance.training.declared.cases import StepCase
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.inputs import Inputs, Unusable
from conformance.training.recorder import hooks, shards
from conformance.training.recorder.given import Given
from conformance.training.recorder.names import plain
from conformance.training.recorder.plan import Plan
from conformance.training.recorder.records import Piece

RETURN_THEM = "If the trainer keeps flat, master or hidden parameters, return (loss, {name: whole gradient})"
_WORTH_COLLECTING = 2**18  # weights. A wrapped model is in a reference cycle, and would outlive its case.


@dataclass(frozen=True)
class Job:
    """One recorded call of a step, or of its oracle."""

    recipe: Recipe
    plan: Plan
    micro_batches: int = 1
    other_seed: bool = False  # whether the global generators start from another state
    followed: folders.Files | None = None  # for ranks that may be on other machines: the run that it follows


@dataclass
class StepResult:
    """What a rank knows of a call besides its recording."""

    unusable: str | None = None  # why the model or the batch could not be built
    refusal: str | None = None  # why the call could not be recorded
    checksum: int = 0
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the given model's parameters
    line: str = ""  # at which the step returned, or waited in vain for other ranks
    loss: float | None = None  # this rank's part, if it is a DTensor
    loss_part: Piece | None = None
    malformed: str | None = None  # what is wrong with the returned loss
    returns_gradients: bool = False
    mismatch: str | None = None  # what is wrong with those
    never_waited: list[str] = field(default_factory=list)  # the lines that started such collectives
    files: folders.Files = field(default_factory=dict)  # its recording, if it got the followed run in the job


class StepContext(RankContext[Trainer, StepCase]):
    def __init__(self, *arguments: Any) -> None:
        hooks.installed()  # before the user's module is imported, which may compile a function
        super().__init__(*arguments)

    def held_part(self, rank_in_group: int) -> tuple[tuple[int, int, int], Tensor | None]:
        mesh = self.case.mesh
        place = dict(zip(mesh, map(int, np.unravel_index(rank_in_group, tuple(mesh.values()))), strict=True))
        classes = self.case.vocab_size // mesh["tp"]
        positions = torch.arange(self.case.positions).chunk(mesh["sp"])[place["sp"]].clone()
        return (place["tp"] * classes, (place["tp"] + 1) * classes, self.case.vocab_size), positions


class StepScenario(BaseScenario):
    context_type = StepContext


def scenario(job: Job) -> StepScenario:
    """Return a task in which every rank calls the step, and leaves a ``StepResult`` in ``context.extra``."""
    return StepScenario("step", functools.partial(perform, job=job, work=_step))


def perform(context: StepContext, job: Job, work: Callable[[StepContext, Job], None]) -> None:
    """Do ``work``, and then restore torch's random generators and global settings, such as TF32."""
    device, result = context.shard.device, StepResult()
    context.extra = result
    with torch.random.fork_rng([device] if device.type == "cuda" else []), global_state.switched(0):
        try:
            work(context, job)
        except Unusable as error:
            result.unusable = str(error)
    if sum(map(np.prod, result.shapes.values())) > _WORTH_COLLECTING:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or glibc keeps what an idle rank has freed


@contextlib.contextmanager
def recorded(built: Inputs, trainer: Trainer, job: Job, result: StepResult) -> Iterator[tuple[Given, hooks.Finish]]:
    """Record what the block does with the model, from seeded generators."""
    given = Given(built.model, may_be_copied="pp" in trainer.mesh_dims)
    result.checksum, result.shapes = built.checksum, {one.name: one.shape for one in given.parameters.values()}

    def refuse(why: str) -> NoReturn:
        result.refusal = result.refusal or why
        raise RuntimeError(why)

    if job.plan.watches_only and job.plan.weight_rounding:
        for name, tensor in built.model.named_parameters():
            if shards.is_readable(tensor):
                shards.jitter(tensor, name, job.plan.weight_rounding)
    inputs.seed_everything(job.recipe.seed + 1 + job.other_seed)
    with (
        folders.on_this_machine(job.plan, job.followed, result.files) as plan,
        hooks.recording(plan, given, refuse) as finish,
    ):
        yield given, finish


def _step(context: StepContext, job: Job) -> None:
    trainer, rank, device, result = context.declaration, context.rank, context.shard.device, context.extra
    built = inputs.build(trainer, job.recipe, device)
    keywords = {"micro_batches": job.micro_batches} if "accumulation" in trainer.supports else {}

    def ended_at(line: str) -> None:
        result.line = rank.tracer.stranded_at if rank.tracer.stranded else line

    with recorded(built, trainer, job, result) as (given, finish):
        rank.phase = IN_THE_STEP
        with (
            _finding_the_last_line(trainer.function, ended_at),
            rank.tracer.phase(IN_THE_STEP),
            inputs.precision(job.recipe, device),
        ):
            returned = trainer.function(built.model, built.batch, context.shard, **keywords)
        result.never_waited = rank.tracer.pending.abandoned(functional=False)
        result.returns_gradients = (
            isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
        )
        loss, gradients = returned if result.returns_gradients else (returned, None)
        _note_loss(loss, result)
        finish(None if gradients is None else _by_name(gradients, given, result))


def _note_loss(loss: object, result: StepResult) -> None:
    if isinstance(loss, numbers.Real) and not isinstance(loss, bool):
        result.loss = float(loss)
    elif isinstance(loss, Tensor) and loss.numel() == 1:
        if (own := shards.local(loss)).numel():
            result.loss, result.loss_part = float(own), shards.placed(loss, None)
    elif loss is not None:
        shape = f" of shape {list(loss.shape)}" if isinstance(loss, Tensor) else ""
        result.malformed = f"returned {kind_of(loss)}{shape}; return one number, None, or (loss, {{name: gradient}})"


def _by_name(returned: Mapping[Any, Any], given: Given, result: StepResult) -> dict[str, Tensor | None]:
    """Return a gradient, or None, for each of the model's parameters. A tied one may be under any of its names."""
    named = {plain(str(key)): gradient for key, gradient in returned.items()}
    for name, gradient in named.items():
        if name not in given.parameters:
            result.mismatch = f"it returned a gradient for {name!r}, but the model has {listing(given.parameters)}"
        elif not isinstance(gradient, Tensor | None):
            result.mismatch = f"it returned a {type(gradient).__name__} as the gradient of {name}, not a tensor"
        elif gradient is not None and list(gradient.shape) != (shape := given.parameters[name].shape):
            result.mismatch = f"it returned a gradient of shape {list(gradient.shape)} for {name}, which has {shape}"
    absent = (one.name for one in given.parameters.values() if named.keys().isdisjoint(one.names))
    return {} if result.mismatch else dict.fromkeys(absent) | named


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
