"""On rank 0: the right loss and gradient of a step, computed in one process, and those that known faults would give."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.training.declared import hypotheses, inputs, stepping
from conformance.training.declared.batches import IGNORED, Recipe
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.hypotheses import Fault
from conformance.training.declared.inputs import Inputs, Unusable
from conformance.training.declared.stepping import Job, StepContext, StepScenario
from conformance.training.judge import gaps
from conformance.training.judge.gaps import Gap
from conformance.training.recorder import dropout
from conformance.training.recorder.names import plain
from conformance.training.recorder.steps import Step


@dataclass(frozen=True)
class Fit:
    """How far a step's gradients are from those that a fault would give."""

    fault: Fault
    gaps: dict[str, Gap]


def scenario(job: Job, is_exact: bool) -> StepScenario:
    """Return a task in which rank 0 records the reference's gradient: in fp64, or else in the recipe's dtype."""
    return _on_rank_0(job, functools.partial(_differentiate, is_exact=is_exact))


def fitting_scenario(job: Job, got: Step) -> StepScenario:
    """Return a task in which rank 0 leaves a ``Fit`` of the step ``got`` to each known fault in ``context.extra``."""
    return _on_rank_0(job, functools.partial(_fit, got=got))


def _on_rank_0(job: Job, work: Callable[[StepContext, Job], None]) -> StepScenario:
    return StepScenario("reference", functools.partial(_perform, job=job, work=work))


def _perform(context: StepContext, job: Job, work: Callable[[StepContext, Job], None]) -> None:
    if context.shard.rank == 0:
        with context.rank.tracer.phase("suite"):  # so that a reference which issues a collective is stopped at once
            stepping.perform(context, job, work)


def _differentiate(context: StepContext, job: Job, is_exact: bool) -> None:
    trainer, device = context.declaration, context.shard.device
    built = inputs.build(trainer, job.recipe, device, torch.float64 if is_exact else None)
    with stepping.recorded(built, trainer, job, context.extra) as (_, finish):
        with inputs.precision(job.recipe, device):  # autocast leaves fp64 alone
            loss = _loss(trainer, built)
            with inputs.blaming("the backward of its reference"):
                loss.backward()
        context.extra.loss = float(loss.detach())
        finish({plain(name): one.grad for name, one in built.model.named_parameters() if one.grad is not None})


def _loss(trainer: Trainer, built: Inputs) -> Tensor:
    """Return the reference loss: the trainer's own function, or else next-token cross-entropy."""
    if not callable(trainer.reference):
        logits, labels = _logits_and_labels(built)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORED)
    else:
        with inputs.blaming(f"its reference, on a model in {next(built.model.parameters()).dtype},"):
            loss = trainer.reference(built.model, built.batch)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise Unusable("its reference must return the loss as one number in a tensor, before any backward or detach")
    return loss


def _fit(context: StepContext, job: Job, got: Step) -> None:
    """Compare the step with one fault's gradients at a time, since all together would not fit the memory."""
    built = inputs.build(context.declaration, job.recipe, context.shard.device, torch.float64)
    context.extra.shapes = {name: list(one.shape) for name, one in built.model.named_parameters()}
    ours = {plain(name): (one, got.tensor(plain(name), "gradient")) for name, one in built.model.named_parameters()}
    dropout.switch_off_in(built.model.modules())
    undo, fits = dropout.switch_off(), []
    try:
        for fault, loss in _faulty_losses(context.declaration, built, job.recipe):
            if loss.requires_grad:
                built.model.zero_grad()
                loss.backward(retain_graph=True)
                found = {
                    name: gaps.between(own.read(own.whole), weight.grad.to_dense().cpu(), 1 / got.probe)
                    for name, (weight, own) in ours.items()
                    if own and weight.grad is not None
                }
                fits.append(Fit(fault, found))
    finally:
        undo()
    context.extra = fits


def _faulty_losses(trainer: Trainer, built: Inputs, recipe: Recipe) -> Iterator[tuple[Fault, Tensor]]:
    if callable(trainer.reference):
        with inputs.blaming("its reference"):
            yield from hypotheses.of_a_function(functools.partial(trainer.reference, built.model), built.batch, recipe)
        return
    logits, labels = _logits_and_labels(built)
    if labels.shape == (recipe.rows, recipe.positions):
        yield from hypotheses.of_next_token(logits, labels, built.drawn, recipe)


def _logits_and_labels(built: Inputs) -> tuple[Tensor, Tensor]:
    """Run the model, and return its ``[B, S, V]`` logits and the unshifted ``[B, S]`` labels.

    The trainer's own batch is used if it has ``input_ids`` and ``labels``, and otherwise the batch that the suite drew.
    """
    has_labels = isinstance(built.batch, Mapping) and all(
        isinstance(built.batch.get(key), Tensor) for key in ("input_ids", "labels")
    )
    batch = built.batch if has_labels else built.drawn
    with inputs.blaming("its model, called as model(input_ids),"):
        output = built.model(batch["input_ids"])
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch["labels"].shape:
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise Unusable(f"its model(input_ids) must give logits [B, S, V], or an object with .logits, but gave {found}")
    largest = int(batch["labels"].max())
    if logits.shape[-1] <= largest:
        advice = "size the model by the vocab_size that the model function is given"
        raise Unusable(f"its model has {logits.shape[-1]} classes, and the batch has class {largest}: {advice}")
    return logits, batch["labels"]
