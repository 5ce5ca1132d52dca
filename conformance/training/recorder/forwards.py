"""Watching one step's calls of modules: its micro-batches, their precision, and any random numbers that they draw."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from . import activations, precision
from .activations import Pass
from .records import PassRecord
from .store import Store


class Forwards:
    """The calls of one step. An outermost call is one that the script makes, and not another module."""

    def __init__(self, sketches: bool = True) -> None:
        self._sketches = sketches
        self.passes: list[Pass] = []
        self.precisions = Counter[str]()
        self.random_in: set[str] = set()
        self.called: set[str] = set()  # the names of the modules that ran with autograd on
        self.has_compiled_code = False
        self._random_state: list[Tensor] | None = None  # since the last outermost call began or ended
        self._trains = self._is_watching = False
        self._cleared = 0  # how many passes there were at the last zero_grad

    def opens_pass(self, caller: object, batch: Tensor | None) -> bool:
        """Return whether an outermost call starts a micro-batch, and is not a later part of the present one."""
        if batch is None:
            return False
        return not self.passes or self.passes[-1].opener == id(caller) or (batch.requires_grad and batch.is_leaf)

    def entering_outermost(self, caller: object, batch: Tensor | None, trains: bool) -> None:
        if batch is not None and trains and self.opens_pass(caller, batch):
            for earlier in self.passes[: self._cleared]:
                earlier.is_cleared = True
            self.passes.append(Pass(caller, batch))
        self._trains = trains
        self._is_watching = self._sketches and trains and bool(self.passes)
        self._random_state = _random_state()

    def leaving_outermost(self, result: object, measures_noise: bool) -> None:
        self._note_random("forward")
        if self._is_watching:
            self.passes[-1].returned(result, measures_noise)
        self._is_watching = False

    def entering(self, name: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Watch a call's input, and return it."""
        given = activations.activation_in([args, kwargs])
        if self._trains and name is not None:
            self.called.add(name)
        if self._is_watching and name is not None:
            self.passes[-1].entering(name, given)
        return given

    def leaving(self, module: nn.Module | None, name: str | None, given: Tensor | None, result: object) -> None:
        made = activations.activation_in(result)
        if made is not None:
            self.precisions[precision.of_call(module, made)] += 1
        if self._is_watching and name is not None:
            self.passes[-1].leaving(name, given, made)

    def note_zero_grad(self) -> None:
        self._cleared = len(self.passes) - bool(self.passes and self.passes[-1].awaits_backward)

    def starting_backward(self) -> None:
        self._note_random("loss")
        self._random_state = None

    def saved(self, store: Store) -> list[PassRecord]:
        return [one.save(store) for one in self.passes if self._sketches and one.is_trained_on]

    def _note_random(self, place: str) -> None:
        before, self._random_state = self._random_state, _random_state()
        if before and not all(map(torch.equal, before, self._random_state)):
            self.random_in.add(place)


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
