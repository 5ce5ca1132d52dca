"""Building the model and batch on which a training step is tested, identically on every rank and for the reference."""

import contextlib
import inspect
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conformance.core import torch_internals
from conformance.ranks.instruments import frames
from conformance.training.declared import batches
from conformance.training.declared.batches import Recipe
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.model import TinyModel

UNSEEDED = (
    "its model function gives other weights at each call: it must build a new model every time, from torch's global "
    "generator, which the suite seeds"
)


class Unusable(Exception):
    """The trainer's ``model``, ``batch`` or ``reference`` function failed, so nothing can be said of its step."""


@dataclass(frozen=True)
class Inputs:
    """The model and the global batch that a training step is given."""

    model: nn.Module
    batch: Any  # what the trainer's `batch` function made of `drawn`, or that itself
    drawn: dict[str, Tensor]
    checksum: int  # of the model's parameters, to see that every rank built the same


def build(trainer: Trainer, recipe: Recipe, device: torch.device, dtype: torch.dtype | None = None) -> Inputs:
    """Build and return the seeded model and global batch on ``device``, with floats cast to ``dtype`` if it is given.

    Raises ``Unusable`` if the trainer's ``model`` or ``batch`` function fails or returns something unfit.
    """
    seed_everything(recipe.seed)
    with blaming("its model function"):
        model = trainer.model(recipe.vocab_size) if trainer.model else TinyModel(recipe.vocab_size, recipe.step.tied)
    if not isinstance(model, nn.Module):
        raise Unusable(f"its model function returned a {type(model).__name__}, not a torch.nn.Module")
    if any(each.is_meta for each in model.parameters()):
        raise Unusable("its model function returned a model on the meta device, which has no values to train")
    if not (trainable := [each for each in model.parameters() if each.requires_grad]):
        raise Unusable("its model function returned a model with no parameter that requires a gradient")
    if recipe.step.frozen and len(trainable) > 1:
        trainable[0].requires_grad_(False)
    if recipe.step.nonzero_weights:
        _replace_zeros(trainable, recipe.seed)
    sums = [float(each.detach().double().abs().sum()) for each in model.parameters()]
    model.to(device)

    drawn = {name: tensor.to(device) for name, tensor in batches.draw(recipe).items()}
    batch: Any = {name: tensor.clone() for name, tensor in drawn.items()}
    if trainer.batch:
        with blaming("its batch function"):
            batch = trainer.batch(batch, model) if _takes_the_model(trainer.batch) else trainer.batch(batch)
        if batch is None:
            raise Unusable("its batch function returned None: it must return the batch")
    if dtype is not None:
        model, batch = model.to(dtype), torch_internals.map_leaves(lambda leaf: _cast(leaf, dtype), batch)
    return Inputs(model, batch, drawn, zlib.crc32(np.array(sums, np.float32).tobytes()))


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)  # torch.manual_seed takes a millisecond for absent devices
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed % 2**63)


def precision(recipe: Recipe, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a bf16 autocast context if the recipe's dtype is bf16, and otherwise a context that does nothing.

    Autocast's weight cache is off, since it would outlive a micro-batch's graph.
    """
    if recipe.dtype != "bf16":
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an exception in the block into ``Unusable``, naming ``what`` raised it and where."""
    try:
        yield
    except Unusable:
        raise
    except Exception as error:
        raised = frames.raised(error, "setup")
        raise Unusable(f"{what} raised {raised.summary} (at {raised.where})") from None


@torch.no_grad()
def _replace_zeros(parameters: list[nn.Parameter], seed: int) -> None:
    """Give each weight that is 0 a small random value, as training would."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    for parameter in parameters:
        values = 0.02 * torch.randn(parameter.shape, generator=generator)
        parameter.copy_(torch.where(parameter == 0, values.to(parameter), parameter))


def _takes_the_model(function: Any) -> bool:
    parameter = inspect.signature(function).parameters.get("model")
    return parameter is not None and parameter.default is parameter.empty


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    is_float = isinstance(leaf, nn.Module) or (isinstance(leaf, Tensor) and leaf.is_floating_point())
    return leaf.to(dtype) if is_float else leaf
