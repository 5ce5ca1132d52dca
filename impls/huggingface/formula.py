"""Logits written as a formula: the head's linear product, and the operations that the model then applied to it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from impls._core.arguments import product_dtype


@dataclass(frozen=True)
class Folded:
    """Uncomputed logits in the form that a fused loss takes: ``cap * tanh(scale * F.linear(hidden, weight, bias))``.

    With no cap, they are ``scale * F.linear(hidden, weight, bias)``.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Folded":
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)


@dataclass(frozen=True)
class Formula:
    """A recipe for logits that have not been computed: ``F.linear(hidden, weight, bias)``, then ``operations``.

    ``compute`` replays the operations one by one, so its result is the unfused model's to the last bit. ``fold`` gives
    the same function in the form that a fused loss takes. ``record`` accepts only operations that can be folded.
    """

    hidden: Tensor  # [..., D], never a DTensor
    weight: Tensor  # [V, D], or a DTensor that shards V
    bias: Tensor | None  # [V]
    autocast: torch.dtype | None  # as it was in the head
    requires_grad: bool
    operations: tuple[tuple[str, Any], ...]  # each one's name and argument
    # Of the result:
    classes: int
    dtype: torch.dtype
    device: torch.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.classes])

    @property
    def is_dtensor(self) -> bool:
        return isinstance(self.weight, DTensor) and not self.has("to_local")

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.operations)

    def then(self, name: str, argument: Any = None) -> "Formula":
        return replace(self, operations=(*self.operations, (name, argument)))

    def tensors(self) -> list[Tensor]:
        """List the hidden states, weight and bias, then those of any added term, in the order of ``map``."""
        added = [tensor for name, other in self.operations if name == "add" for tensor in other.tensors()]
        return [self.hidden, self.weight, *([] if self.bias is None else [self.bias]), *added]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Formula":
        """Return a copy with ``function`` applied to the hidden states, weight and bias, and to any added term's."""
        return replace(
            self,
            hidden=function(self.hidden),
            weight=function(self.weight),
            bias=None if self.bias is None else function(self.bias),
            operations=tuple((name, each.map(function) if name == "add" else each) for name, each in self.operations),
        )


def of_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Formula:
    """Return a ``Formula`` that describes ``F.linear(hidden, weight, bias)`` without computing it.

    It remembers the current autocast dtype, and whether the result would require a gradient.
    """
    trains = hidden.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    return Formula(
        hidden.to_local() if isinstance(hidden, DTensor) else hidden,  # replicated
        weight,
        bias,
        autocast=_current_autocast(hidden.device.type),
        requires_grad=trains and torch.is_grad_enabled(),
        operations=(),
        classes=weight.shape[0],
        dtype=product_dtype(hidden),
        device=hidden.device,
    )


def record(formula: Formula, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Formula | None:
    """Return ``formula``, a recipe for uncomputed logits, with ``logits.method(*arguments, **keywords)`` appended.

    Returns None if a fused loss could not apply that operation. Where torch would return the very same tensor, this
    returns the very same formula.
    """
    if method == "to":
        return _record_to(formula, arguments, keywords)
    if method == "redistribute" and not arguments and set(keywords) <= {"placements", "async_op"}:
        return _record_redistribute(formula, tuple(keywords.get("placements", ())))
    if keywords or len(arguments) > 1:
        return None
    if arguments:
        return _record_binary(formula, method, arguments[0])
    if method == "float":
        return _record_to(formula, (torch.float32,), {})
    if method == "contiguous" and not formula.has("cut"):
        return formula
    if method == "tanh" and not formula.has("tanh"):
        return formula.then("tanh")
    if method == "to_local" and isinstance(formula.weight, DTensor):
        classes = formula.classes if formula.has("replicate") else formula.weight.to_local().shape[0]
        return replace(formula.then("to_local"), classes=classes)
    return None


def _record_binary(formula: Formula, method: str, other: Any) -> Formula | None:
    if method in ("mul", "rmul", "div", "truediv") and isinstance(other, (int, float)) and 0 < other < math.inf:
        return formula.then("mul" if method in ("mul", "rmul") else "div", other)
    if isinstance(formula.weight, DTensor):
        return None
    if method == "getitem" and isinstance(other, tuple) and len(other) == 2 and other[0] is ...:
        cut = other[1]  # logits[..., :n] drops the vocabulary's padding
        if isinstance(cut, slice) and cut.start is None and cut.step is None and isinstance(cut.stop, int):
            return replace(formula.then("cut", cut.stop), classes=cut.stop) if 0 < cut.stop <= formula.classes else None
    if method == "add" and isinstance(other, Formula):  # a LoRA's update
        are_alike = _kind(formula) == _kind(other) and not isinstance(other.weight, DTensor)
        if are_alike and not formula.has("tanh", "to") and not other.has("tanh", "to"):
            return replace(formula.then("add", other), requires_grad=formula.requires_grad or other.requires_grad)
    return None


def _kind(formula: Formula) -> tuple[object, ...]:
    return formula.shape, formula.dtype, formula.device, formula.autocast


def _record_redistribute(formula: Formula, placements: tuple[Placement, ...]) -> Formula | None:
    """Return the logits' recipe after a DTensor ``redistribute``, or None if a fused loss cannot follow it.

    It accepts what ``ColwiseParallel``'s hook does: gathering the classes, or leaving them sharded.
    """
    if placements == (Replicate(),):
        return formula.then("replicate")
    return formula if placements == (Shard(-1),) and not formula.has("replicate") else None


def _record_to(formula: Formula, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Formula | None:
    dtype, device = formula.dtype, formula.device
    for target in (*arguments, *[value for name, value in keywords.items() if name != "non_blocking"]):
        if isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, (torch.device, str)) or type(target) is int:
            device = torch.empty(0, device=target).device  # with its index
        elif target is not None:
            return None
    if (dtype, device) == (formula.dtype, formula.device):
        return formula
    is_exact = dtype == formula.dtype or (dtype.is_floating_point and dtype.itemsize > formula.dtype.itemsize)
    return replace(formula.then("to", (device, dtype)), dtype=dtype, device=device) if is_exact else None


def compute(formula: Formula) -> Tensor:
    """Compute the logits ``[..., classes]``: run the linear layer in ``formula``, then each operation that it lists."""
    with torch.set_grad_enabled(formula.requires_grad):
        hidden, weight = formula.hidden, formula.weight
        if isinstance(weight, DTensor):
            hidden = DTensor.from_local(hidden, weight.device_mesh, [Replicate()], run_check=False)
        with autocast_of(formula):
            logits: Any = F.linear(hidden, weight, formula.bias)
        for name, argument in formula.operations:
            if name == "add":
                logits = logits + compute(argument)
            elif name == "cut":
                logits = logits[..., :argument]
            elif name == "to":
                logits = logits.to(*argument)
            elif name == "replicate":
                logits = logits.redistribute(placements=[Replicate()])
            else:
                logits = getattr(logits, name)(*([] if argument is None else [argument]))
    return logits


def fold(formula: Formula) -> Folded:
    """Collapse the linear layer and the operations in ``formula`` into one matmul, one scale and one soft cap.

    Nothing is multiplied out to logits. Changes of device and widenings of dtype are dropped.
    """
    folded = Folded(formula.hidden, formula.weight, formula.bias)
    for name, argument in formula.operations:
        if name in ("mul", "div"):
            folded = folded.times(argument if name == "mul" else 1 / argument)
        elif name == "tanh":
            folded = replace(folded, cap=1.0)
        elif name == "cut":
            bias = None if folded.bias is None else folded.bias[:argument]
            folded = replace(folded, weight=folded.weight[:argument], bias=bias)
        elif name == "add":
            folded = _side_by_side([folded, fold(argument)], argument.dtype)
    return folded


def _side_by_side(terms: list[Folded], dtype: torch.dtype) -> Folded:
    """Fold a sum of products into one product: ``x A' + y B' = [x y] [A B]'``."""
    hidden = torch.cat([(term.hidden * term.scale).to(dtype) for term in terms], -1)
    weight = torch.cat([term.weight.to(dtype) for term in terms], -1)
    biases = [term.bias * term.scale for term in terms if term.bias is not None]
    return Folded(hidden, weight, sum(biases[1:], biases[0]) if biases else None)


def autocast_of(formula: Formula) -> contextlib.AbstractContextManager[Any]:
    """Return a context that restores the autocast state in which the model's head was called."""
    device = formula.hidden.device.type
    if _current_autocast(device) == formula.autocast:
        return contextlib.nullcontext()
    return torch.autocast(device, formula.autocast, enabled=formula.autocast is not None)


def _current_autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
