"""Sketches of what goes into and comes out of each module, and of the gradients there, for locating a fault.

A sketch is a fixed random projection of each token's activation onto a few numbers.
"""

import contextlib
import functools
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import shards
from .plan import ROUNDOFFS
from .records import PassRecord
from .store import Store

_NUMBERS = 4


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the plain tensors in a call's arguments or result. A subclass might compute or communicate if touched."""
    if type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the batch that a model is called with: its ``input_ids``, or else its first tensor."""
    batches = [value for value in (kwargs, *args) if isinstance(value, Mapping)]
    found = next(tensors_in([[batch.get("input_ids") for batch in batches], args, kwargs]), None)
    if found is None or not found.numel() or not found.ndim or found.is_complex():
        return None
    if not found.is_floating_point() and torch.equal(
        found.flatten().long().cpu(), torch.arange(found.numel(), device="cpu")
    ):
        return None  # positions, which a script that calls its modules one by one may embed first
    return found


def activation_in(value: object) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.ndim), None)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the recorder's own operations from autograd, autocast and selective checkpointing, which replays them."""
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


class Pass:
    """One micro-batch's forward and backward."""

    def __init__(self, opener: object, batch: Tensor) -> None:
        self.opener = id(opener)  # the module whose next call starts the next pass
        self.awaits_backward = False  # which never comes for an evaluation that leaves autograd on
        self.is_cleared = False
        self._points: list[str] = []
        self._widths: list[int] = []
        self._forward: list[Tensor] = []
        self._backward: dict[int, Tensor] = {}
        self._calls = Counter[str]()
        self._latest: Tensor | None = None  # watched in the present outermost call; in the end, the logits
        self._consumed = WeakIdKeyDictionary()  # the tensors that a finished module has read
        self._hooks = WeakIdKeyDictionary()  # by tensor: the ids of its hooks, in the order in which they run
        if batch.is_floating_point():
            self._kind = "activations" if batch.requires_grad else "values"
            self._lead = batch.shape[:2] if batch.ndim == 3 else batch.shape[:1]
            self._inputs = _sketch(batch, len(batch))
        else:
            self._kind, self._lead = "tokens", batch.shape[:2]
            self._inputs = batch.reshape(len(batch) if batch.ndim > 1 else 1, -1).to(torch.int64, copy=True)
        self._rows = len(self._inputs)

    def entering(self, name: str, tensor: Tensor | None) -> None:
        self._calls[name] += 1
        # A gradient is the sum over all of a tensor's readers, so it says something only of the first.
        self._watch(f"{name} input {self._calls[name]}", tensor, tensor is not None and tensor not in self._consumed)

    def leaving(self, name: str, given: Tensor | None, tensor: Tensor | None) -> None:
        if given is not None and given is not tensor:
            self._consumed[given] = True
        self._watch(f"{name} output {self._calls[name]}", tensor, True)

    def returned(self, result: object, measures_noise: bool) -> None:
        """Watch the result of an outermost call, to learn whether a backward ever reaches it."""
        logits, self._latest = self._latest, None
        if measures_noise and logits is not None and logits.requires_grad:
            logits.register_hook(_with_softmax_bias)
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None:
                self.awaits_backward = True
                tensor.register_hook(lambda gradient: setattr(self, "awaits_backward", False))

    @property
    def is_trained_on(self) -> bool:
        return bool(self._backward) or not self.awaits_backward

    def save(self, store: Store) -> PassRecord:
        shape = (len(self._points), self._rows, math.prod(self._lead) // self._rows, _NUMBERS)
        forward, backward = (torch.full(shape, math.nan, dtype=torch.float32, device="cpu") for _ in range(2))
        for table, sketches in ((forward, enumerate(self._forward)), (backward, self._backward.items())):
            for index, sketch in sketches:
                table[index] = sketch.view(shape[1:])
        inputs, ahead, back = map(store.save, (self._inputs, forward, backward))
        return PassRecord(self._kind, inputs, self._points, self._widths, ahead, back, self.is_cleared)

    def _watch(self, point: str, tensor: Tensor | None, with_gradient: bool) -> None:
        tokens = math.prod(self._lead)
        if tensor is None or not tensor.numel():
            return
        has_rows = tensor.shape[: len(self._lead)] == self._lead or tensor.shape[:-1] == (tokens,)
        has_positions_first = tensor.ndim > 2 and tensor.shape[1::-1] == self._lead
        if not (has_rows or has_positions_first):
            return
        if has_rows and has_positions_first and "megatron.core" in sys.modules:  # as many rows as positions
            return

        def sketch(values: Tensor) -> Tensor:  # Megatron puts the positions first
            made = _sketch(values, tokens)
            return made if has_rows else _transposed(made, self._lead)

        index, self._latest = len(self._points), tensor
        self._points.append(point)
        self._widths.append(tensor.numel() // tokens)
        self._forward.append(sketch(tensor))

        def keep(gradient: Tensor | None) -> None:
            for plain in tensors_in(gradient):
                self._backward[index] = sketch(plain) + self._backward.get(index, 0)

        if with_gradient and tensor.grad_fn is not None:
            self._hook_first(tensor, keep)

    def _hook_first(self, tensor: Tensor, hook: Any) -> None:
        """Register ``hook`` to run before those registered earlier, as a backward meets the later point first.

        Hooks normally run in the order of their registration, which would blame the wrong side for a script's own hook.
        """
        ours = tensor.register_hook(hook).id
        hooks: Any = tensor._backward_hooks
        placed = [key for key in self._hooks.get(tensor, ()) if key in hooks]
        order = self._hooks[tensor] = [ours, *(key for key in hooks if key != ours and key not in placed), *placed]
        for key in order:
            hooks[key] = hooks.pop(key)


def _with_softmax_bias(gradient: Tensor | None) -> Tensor | None:
    """Return the logits' gradient with its probabilities a little too large, as a softmax in fp32 makes them.

    A long sum loses its small terms, always in one direction, so a repeat on other weights would not show that error.
    """
    if gradient is None:
        return None
    return gradient.add(gradient.relu(), alpha=math.sqrt(gradient.shape[-1]) * ROUNDOFFS["fp32"])


def _sketch(tensor: Tensor, rows: int) -> Tensor:
    with unobserved():
        flat = tensor.reshape(rows, -1)
        return (flat @ _projection(flat.shape[1], flat.dtype, flat.device)).float()


def _transposed(sketch: Tensor, lead: torch.Size) -> Tensor:
    with unobserved():
        return sketch.view(*lead[::-1], -1).transpose(0, 1).flatten(0, 1)


@functools.cache
def _projection(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a matrix of plus and minus 1/16, which is exact in every dtype and keeps fp16 in range."""
    return (shards.noise((width, _NUMBERS), "sketch").sign() / 16).to(device, dtype)
