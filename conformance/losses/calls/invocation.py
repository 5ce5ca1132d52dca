"""One call of a loss on one rank: its arguments, its forward and backward, and what they did."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.core import torch_internals
from conformance.core.declaration import Shard
from conformance.core.wording import kind_of
from conformance.losses import layouts, operations
from conformance.losses.calls import copies
from conformance.losses.calls.memory import InputBuffer
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import PER_LOGIT, Inputs, Spec
from conformance.losses.layouts.base import Malformed, indices, whole_shape


@dataclass(frozen=True)
class Mutation:
    """A change that the loss made to a tensor that it should have left alone."""

    name: str  # of the input
    phase: str  # forward or backward
    detail: str


@dataclass(frozen=True)
class Call:
    """The results and gradients of one forward and backward, by name; None if the call did not get that far.

    Tensors are on the CPU, and those with one value per logit have the class axis last.
    """

    results: dict[str, Tensor] | None = None
    gradients: dict[str, Tensor | None] | None = None
    mutations: tuple[Mutation, ...] = ()
    malformed: str | None = None  # what was wrong with the returned object


class Invocation:
    """One call in progress: this rank's input tensors, and the results, gradients and mutations seen so far."""

    def __init__(self, case: Case, inputs: Inputs, shard: Shard, guarded: bool = True) -> None:
        """Put this rank's part of ``inputs`` on its device. If ``guarded``, keep copies by which to detect mutation."""
        self.placed: dict[str, InputBuffer] = {}
        self.returned: dict[str, Tensor] = {}
        self._case, self._inputs, self._shard, self._guarded = case, inputs, shard, guarded
        self._layout, self._specs = layouts.of(case), operations.of(case).specs(case)
        self._passed = [spec for spec in self._specs.values() if not spec.returned]
        self._mutations: dict[str, Mutation] = {}
        self._results: dict[str, Tensor] | None = None
        self._gradients: dict[str, Tensor | None] | None = None
        self._malformed: str | None = None

        problem = case.problem
        parameter = "leaf" if problem.memory == "leaf" else "plain"
        for spec in self._passed:
            form = problem.memory if spec.factor else parameter if spec.differentiable else problem.target_memory
            form = "leaf" if spec.factor and problem.copies > 1 else form  # which saves a copy
            requires_grad = spec.differentiable and problem.mode != "frozen" and spec.name not in problem.frozen
            self.placed[spec.name] = InputBuffer(
                self._part(spec, inputs.tensors[spec.name]), form, shard.device, requires_grad, guarded
            )

    def refill(self, inputs: Inputs, known: bool) -> None:
        """Overwrite the input tensors in place, as an optimizer does, and forget the results.

        If ``known``, autograd's version counters see the write. Otherwise it goes through ``.data``.
        """
        self._inputs, self._results, self._gradients, self.returned = inputs, None, None, {}
        for spec in self._passed:
            self.placed[spec.name].refill(self._part(spec, inputs.tensors[spec.name]), known)

    def overwrite_labels(self, inputs: Inputs) -> None:
        """Write the values of ``inputs`` over the per-token inputs that have no gradient, as a data loader might."""
        for spec in self._passed:
            if spec.has_tokens and not spec.differentiable:
                self.placed[spec.name].refill(self._part(spec, inputs.tensors[spec.name]), known=True)

    def call(self, function: Callable[..., Any]) -> Any:
        """Call ``function`` on this rank's inputs, in the problem's mode (such as autocast), and return its result."""
        case, shard = self._case, self._shard
        wrapped = {s: self._layout.wrap(case, s, self.placed[s.name].tensor, shard) for s in self._passed}
        with self._mode():
            return self._layout.call(case, function, wrapped, shard, self._inputs.options)

    def receive(self, returned: Any) -> None:
        """Unpack what the loss returned into ``self.returned``, or record why its type or shape is wrong."""
        try:
            self.returned = self._unpack(returned)
        except Malformed as error:
            self._malformed = str(error)

    def read_results(self) -> None:
        """Copy the returned tensors' current values to the CPU."""
        if self.returned:
            self._results = {name: self._to_cpu(name, value) for name, value in self.returned.items()}

    def roots(self) -> list[tuple[Tensor, Tensor]]:
        """Return ``(value, upstream gradient)`` for each returned value to back-propagate through."""
        roots = []
        for name, whole in self._inputs.upstream.items():
            if name in self.returned and (value := self.returned[name]).requires_grad:
                part, form = self._part(self._specs[name], whole.to(value.dtype)), self._case.problem.upstream_memory
                placed = InputBuffer(part, form, self._shard.device, guarded=self._guarded)
                self.placed[f"upstream gradient of the {name}"] = placed
                roots.append((value, placed.tensor))
        return roots

    def read_gradients(self, clear: bool = True) -> None:
        """Copy the inputs' gradients to the CPU, and record a mutation if backward changed a returned value.

        With ``clear``, each ``.grad`` is then reset to None.
        """
        if self._malformed:
            return
        self._gradients = {}
        for name, placed in self.placed.items():
            if placed.leaf.requires_grad:
                gradient = placed.gradient(clear)
                if gradient is None and placed.tensor.numel() == 0:  # nothing to get wrong
                    gradient = placed.tensor
                elif gradient is None and self._specs[name].constant:
                    gradient = torch.zeros_like(placed.tensor)
                self._gradients[name] = None if gradient is None else self._to_cpu(name, gradient)
        for name, before in (self._results or {}).items():
            if not torch.allclose(before, self._to_cpu(name, self.returned[name]), 0, 0, equal_nan=True):
                change = Mutation(f"returned {name}", "backward", "it differs from what forward returned")
                self._mutations.setdefault(change.name, change)

    def look_for_changes(self, phase: str) -> None:
        """Record each input or upstream gradient that has newly changed as a mutation in ``phase``."""
        for name, placed in self.placed.items():
            if name not in self._mutations and (change := placed.change()):
                self._mutations[name] = Mutation(name, phase, change)

    def seen(self) -> Call:
        """Return a snapshot of the results, gradients and changed inputs that have been recorded so far."""
        return Call(self._results, self._gradients, tuple(self._mutations.values()), self._malformed)

    def _mode(self) -> contextlib.AbstractContextManager[Any]:
        problem = self._case.problem
        if problem.mode == "autocast":
            return torch.autocast(self._shard.device.type, torch.float16 if problem.dtype == "fp16" else torch.bfloat16)
        modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
        return modes.get(problem.mode, contextlib.nullcontext)()

    def _part(self, spec: Spec, whole: Tensor) -> Tensor:
        """Return this rank's part of an unsharded tensor, with the class axis where the adapter expects it."""
        region = self._layout.region(self._case, spec, self._shard.rank)
        part = copies.repeated(self._case, whole, region) if spec.has_tokens else whole[region]
        part = self._layout.local(self._case, spec, self._shard.rank, part)
        return part.movedim(-1, self._layout.class_axis(self._case)) if spec.axes == PER_LOGIT else part

    def _unpack(self, returned: Any) -> dict[str, Tensor]:
        names = self._case.returns
        if len(names) > 1 and not (isinstance(returned, tuple | list) and len(returned) == len(names)):
            raise Malformed(f"returned {kind_of(returned)}, but its adapter declares the tuple ({', '.join(names)})")
        values = {}
        for name, given in zip(names, returned if len(names) > 1 else [returned], strict=True):
            value = values[name] = self._layout.unwrap(self._case, self._specs[name], given, self._shard)
            if value.is_floating_point() == self._specs[name].integer or value.device.type != self._shard.device.type:
                raise Malformed(f"returned the {name} as {value.dtype} on {value.device}")
            if list(value.shape) != (shape := self._shape(self._specs[name])):
                why = f" with reduction {self._case.problem.reduction!r}" if name == "loss" else ""
                if name == "loss" and self._case.problem.reduction == "none":
                    why += " (when the suite passes no reduction, it expects one loss per token)"
                raise Malformed(f"returned the {name} with shape {list(value.shape)}, expected {shape}{why}")
        return values

    def _shape(self, spec: Spec) -> list[int]:
        """Return the shape in which this rank must return the value."""
        region = self._layout.region(self._case, spec, self._shard.rank)
        shape = [len(indices(index, n)) for index, n in zip(region, whole_shape(self._case, spec), strict=True)]
        if spec.axes == PER_LOGIT:
            shape.insert(self._layout.class_axis(self._case) % len(shape), shape.pop())
        return shape

    def _to_cpu(self, name: str, tensor: Tensor) -> Tensor:
        spec, tensor = self._specs[name], torch_internals.finished(tensor.detach())
        if spec.axes == PER_LOGIT:
            tensor = tensor.movedim(self._layout.class_axis(self._case), -1)
        return (copies.extremes(self._case, tensor) if spec.has_tokens else tensor).to("cpu", copy=True)
