"""A training step's reference loss and gradients, computed unsharded on rank 0: in fp64, and in the tested dtype."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from conformance.training.declared import hypotheses, inputs
from conformance.training.declared.batches import IGNORED, Recipe
from conformance.training.declared.capture import Gradients
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.inputs import Inputs, Unusable
from conformance.training.declared.stepping import StepContext, StepResult, StepScenario, keeping_global_state


@dataclass(frozen=True)
class Runs:
    """Single-process runs of one training step, from which its reference gradients and tolerances are derived."""

    exact: StepResult  # the right values
    rounded: StepResult  # differs from `exact` by about as much as rounding can
    repeats: tuple[StepResult, StepResult]  # two runs that differ only in the state of the random generators


def scenario(recipe: Recipe) -> StepScenario:
    """Return a task for the ranks in which rank 0 computes the reference loss and gradients in one process.

    Rank 0 leaves a ``Runs`` in ``context.extra``, or a message if the trainer's model, batch or reference fails.
    """
    return StepScenario("reference", functools.partial(_on_rank_0, work=_runs, recipe=recipe))


def hypothesis_scenario(recipe: Recipe) -> StepScenario:
    """Return a task for the ranks in which rank 0 computes the gradients that each known fault of a step would give.

    Rank 0 leaves a list of (fault, gradients) in ``context.extra``, or a message if it cannot.
    """
    return StepScenario("hypotheses", functools.partial(_on_rank_0, work=_predictions, recipe=recipe))


def _on_rank_0(context: StepContext, work: Callable[[Trainer, Recipe, torch.device], Any], recipe: Recipe) -> None:
    if context.shard.rank == 0:
        # Traced, so that a reference which issues a collective is stopped at once.
        with keeping_global_state(context.shard.device), context.rank.tracer.phase("suite"):
            try:
                context.extra = work(context.declaration, recipe, context.shard.device)
            except Unusable as error:
                context.extra = str(error)


def _runs(trainer: Trainer, recipe: Recipe, device: torch.device) -> Runs:
    """Compute the reference loss and gradients once in fp64, and twice with different seeds in the recipe's dtype."""
    exact = _differentiate(trainer, inputs.build(trainer, recipe, device, torch.float64))
    given, rounded = inputs.build(trainer, recipe, device), []
    if given.checksum != exact.checksum:
        raise Unusable(inputs.UNSEEDED)
    for seed in (1, 2):
        inputs.seed_everything(recipe.seed + seed)
        with inputs.precision(recipe, device):
            rounded.append(_differentiate(trainer, given))
    return Runs(exact, rounded[0], (rounded[0], rounded[1]))


def _differentiate(trainer: Trainer, given: Inputs) -> StepResult:
    """Return the reference loss and gradients: of the trainer's own function, or else of next-token cross-entropy."""
    if not callable(trainer.reference):
        logits, labels = _logits_and_labels(given)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORED)
    else:
        with inputs.blaming(f"its reference, on a model in {next(given.model.parameters()).dtype},"):
            loss = trainer.reference(given.model, given.batch)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise Unusable("its reference must return the loss as one number in a tensor, before any backward or detach")
    with inputs.blaming("the backward of its reference"):
        return StepResult(checksum=given.checksum, loss=float(loss.detach()), gradients=_gradients(given.model, loss))


def _predictions(trainer: Trainer, recipe: Recipe, device: torch.device) -> list[tuple[hypotheses.Fault, Gradients]]:
    """Return each known fault of a training step with the fp64 gradients that it would give on this model and batch."""
    given = inputs.build(trainer, recipe, device, torch.float64)
    if callable(trainer.reference):
        with inputs.blaming("its reference"):
            losses = list(
                hypotheses.of_a_function(functools.partial(trainer.reference, given.model), given.batch, recipe)
            )
    else:
        logits, labels = _logits_and_labels(given)
        fits = labels.shape == (recipe.rows, recipe.positions)
        losses = list(hypotheses.of_next_token(logits, labels, given.drawn, recipe)) if fits else []
    return [(fault, _gradients(given.model, loss)) for fault, loss in losses if loss.requires_grad]


def _logits_and_labels(given: Inputs) -> tuple[Tensor, Tensor]:
    """Run the model, and return its ``[B, S, V]`` logits and the unshifted ``[B, S]`` labels.

    The trainer's own batch is used if it has ``input_ids`` and ``labels``, and otherwise the batch that the suite drew.
    """
    has_labels = isinstance(given.batch, Mapping) and all(
        isinstance(given.batch.get(key), Tensor) for key in ("input_ids", "labels")
    )
    batch = given.batch if has_labels else given.drawn
    with inputs.blaming("its model, called as model(input_ids),"):
        output = given.model(batch["input_ids"])
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch["labels"].shape:
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise Unusable(f"its model(input_ids) must give logits [B, S, V], or an object with .logits, but gave {found}")
    largest = int(batch["labels"].max())
    if logits.shape[-1] <= largest:
        advice = "size the model by the vocab_size that the model function is given"
        raise Unusable(f"its model has {logits.shape[-1]} classes, and the batch has class {largest}: {advice}")
    return logits, batch["labels"]


def _gradients(model: nn.Module, loss: Tensor) -> Gradients:
    model.zero_grad()
    loss.backward(retain_graph=True)
    named = model.named_parameters(remove_duplicate=False)
    return {
        name: None if weight.grad is None else weight.grad.to_dense().to("cpu", copy=True) for name, weight in named
    }
