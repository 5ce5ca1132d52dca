"""Capturing the gradients that a trainer hands to its optimizer, by the names of the model's parameters."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from conformance.core.wording import listing
from conformance.training.recorder.names import plain

Gradients = dict[str, Tensor | None]
_RETURN_THEM = "If the trainer keeps flat or hidden parameters, return (loss, {name: whole gradient})"


class Mismatch(Exception):
    """The trainer's parameters are not the model's, so its gradients cannot be judged."""


class Capture:
    """The gradients of a model, which the trainer may wrap, shard or replace parts of in place.

    Each parameter's gradient is copied when an optimizer that holds it first steps.
    """

    def __init__(self, model: nn.Module) -> None:
        self.stepped = False  # whether any optimizer did
        self.learning: set[str] = set()  # the parameters that an optimizer passed over, with a gradient other than 0
        self._model = model
        given = dict(model.named_parameters(remove_duplicate=False))
        self._shapes = {name: parameter.shape for name, parameter in given.items()}
        self._owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in given}
        first_names: dict[int, str] = {}
        self._first_names = {name: first_names.setdefault(id(each), name) for name, each in given.items()}
        self._handed: Gradients = {}
        self._strangers: list[torch.Size] = []  # of the tensors that an optimizer holds and the model does not

    def watching_optimizers(self) -> AbstractContextManager[Any]:
        """Copy the model's gradients whenever any torch optimizer is about to step, until the context is left."""
        return register_optimizer_step_pre_hook(self._before_step)

    def parameters(self) -> dict[str, Tensor]:
        """Return the model's current parameters by their original names, even if the trainer wrapped or replaced them.

        A name that no longer leads to a tensor is left out.
        """
        by_name = {plain(name): each for name, each in self._model.named_parameters(remove_duplicate=False)}
        found = {
            name: by_name.get(plain(name), getattr(owner, name.rpartition(".")[2], None))
            for name, owner in self._owners.items()
        }
        return {name: each for name, each in found.items() if isinstance(each, Tensor)}

    def untied(self) -> list[tuple[str, str]]:
        """Return the pairs of names that were one parameter in the given model, and are now two."""
        now = self.parameters()
        return [(first, name) for name, first in self._first_names.items() if now.get(name) is not now.get(first)]

    def not_handed(self) -> list[str]:
        """Return the names of the parameters that were in no optimizer that stepped; empty if none stepped at all."""
        return [name for name in self._shapes if self.stepped and name not in self._handed]

    def gradients(self, returned: Mapping[str, Any] | None) -> Gradients:
        """Return the training step's gradients by parameter name, with None for a parameter that has none.

        They come from ``returned``, the dict that the step returned, if any; else from the copies made when an
        optimizer stepped; else from ``.grad``. Raises ``Mismatch`` if their names or shapes do not fit the model.
        """
        if returned is not None:
            found = self._named(returned)
        else:
            now = self.parameters()
            if self._strangers:
                raise Mismatch(
                    f"the optimizer holds {len(self._strangers)} tensor(s) that are not the model's parameters, the "
                    f"first of shape {list(self._strangers[0])}. Build the optimizer after wrapping or sharding the "
                    f"model, and add adapters such as LoRA in the model= function. {_RETURN_THEM}"
                )
            if gone := self._shapes.keys() - now.keys():
                raise Mismatch(f"the model no longer has {listing(sorted(gone))}. {_RETURN_THEM}")
            found = {name: self._handed.get(name) if self.stepped else _copy(now[name].grad) for name in self._shapes}
        for name, gradient in found.items():
            if gradient is not None and gradient.shape != self._shapes[name]:
                raise Mismatch(
                    f"the gradient of {name} has shape {list(gradient.shape)}, but the parameter that the trainer was "
                    f"given has {list(self._shapes[name])}. A shard must be a DTensor. {_RETURN_THEM}"
                )
        return found

    def _named(self, returned: Mapping[str, Any]) -> Gradients:
        """Return copies of the gradients that the step ``returned``, keyed by the model's original parameter names.

        A tied parameter's gradient may be given under any one of its names. Raises ``Mismatch`` for an unknown name or
        a value that is neither a tensor nor None.
        """
        by_plain_name = {plain(name): name for name in self._shapes}
        found: Gradients = {}
        for key, gradient in returned.items():
            if (name := key if key in self._shapes else by_plain_name.get(plain(str(key)))) is None:
                raise Mismatch(f"it returned a gradient for {key!r}, but the model has {listing(self._shapes)}")
            if not isinstance(gradient, Tensor | None):
                raise Mismatch(f"it returned a {type(gradient).__name__} as the gradient of {key}, not a tensor")
            found[name] = _copy(gradient)
        shared = {self._first_names[name]: gradient for name, gradient in found.items()}
        return {name: found.get(name, shared.get(first)) for name, first in self._first_names.items()}

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Copy the gradients that ``optimizer`` is about to apply.

        This is an optimizer step pre-hook. If ``step`` was given a closure, return new arguments whose closure makes
        the copy after it has run.
        """
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)  # the optimizer comes first
        if not callable(closure):
            self._copy_from(optimizer)
            return None

        def closure_then_copy() -> Any:
            loss = closure()
            self._copy_from(optimizer)
            return loss

        if "closure" in keywords:
            return arguments, keywords | {"closure": closure_then_copy}
        return (arguments[0], closure_then_copy, *arguments[2:]), keywords

    def _copy_from(self, optimizer: Optimizer) -> None:
        """Save each model parameter's gradient in ``optimizer`` once, and note any tensors that the model lacks."""
        held = {id(each): each for group in optimizer.param_groups for each in group["params"]}
        now, scale = self.parameters(), getattr(optimizer, "grad_scale", None)  # which a fused optimizer divides by
        for name, parameter in now.items():
            if id(parameter) in held and name not in self._handed:
                gradient = _copy(parameter.grad)
                self._handed[name] = gradient if gradient is None or scale is None else gradient / float(scale)
            elif id(parameter) not in held and parameter.requires_grad and _is_nonzero(parameter.grad):
                self.learning.add(name)
        own = set(map(id, now.values()))
        self._strangers += [each.shape for key, each in held.items() if key not in own and each.numel()]
        self.stepped = True


def _is_nonzero(gradient: Tensor | None) -> bool:
    """Return whether this rank's part of a gradient has an element other than 0."""
    if gradient is None:
        return False
    return bool((gradient.to_local() if isinstance(gradient, DTensor) else gradient.to_dense()).any())


def _copy(gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    return gradient.detach().to_dense() if gradient.is_sparse else gradient.detach().clone()
