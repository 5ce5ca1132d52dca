"""The head of a fused model: an ``nn.Linear`` that can return a placeholder, and leave the logits uncomputed."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from impls.huggingface import formula as formulas
from impls.huggingface.lazy_logits import Deferred, ForwardPass, real, stand_in
from impls.kernels import torch_internals


class FusedHead(nn.Linear):
    """A linear layer that, while its model runs with labels, returns a placeholder and computes no logits.

    The placeholder remembers the input, weight and bias for the fused loss. The layer's hooks still run.
    """

    forward_pass: ForwardPass | None = None
    is_fsdp_unit = False  # whether it, or a PEFT layer around it, has a fully_shard of its own
    is_freed_after_forward = False

    def forward(self, input: Tensor) -> Tensor:
        if self.forward_pass is None:
            return super().forward(input)
        hidden, weight, bias = real(input, "linear"), self.weight, self.bias
        if not _can_fuse(hidden, weight):
            self.forward_pass.note_real("the head's weight is neither a plain tensor nor sharded by ColwiseParallel")
            return super().forward(input)
        # An alias outlives `parameter.data = ...`, and a copy also outlives FSDP's freeing of the memory.
        keep = torch.clone if self.is_freed_after_forward else _alias
        formula = formulas.of_linear(hidden, keep(weight), None if bias is None else keep(bias))
        deferred = Deferred(formula, self.forward_pass)
        if self.is_fsdp_unit and torch.compiler.is_compiling():  # FSDP's hooks are never compiled, and need a tensor
            return torch.compiler.disable(stand_in)(deferred)
        return stand_in(deferred)


def _alias(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, DTensor) else tensor.view_as(tensor)


def _can_fuse(hidden: Tensor, weight: Tensor) -> bool:
    if isinstance(weight, DTensor):
        return isinstance(hidden, DTensor) and hidden.placements == (Replicate(),) and weight.placements == (Shard(0),)
    return type(weight) in (Tensor, nn.Parameter) and not isinstance(hidden, DTensor)


def fuse_layers(head: nn.Module) -> bool:
    """Turn the head's plain linear layers that make logits into ``FusedHead``, and return whether it has any.

    A PEFT layer has several: the base layer and a LoRA's second factor, or a trained copy of the head.
    """
    layers = [each for each in head.modules() if isinstance(each, nn.Linear)]
    for layer in layers:
        if layer.out_features == layers[0].out_features:
            _swap_class(layer, nn.Linear, FusedHead)
    return any(isinstance(layer, FusedHead) for layer in layers[:1])


def unfuse_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, FusedHead):
            _swap_class(layer, FusedHead, nn.Linear)
            for name in ("forward_pass", "is_fsdp_unit", "is_freed_after_forward"):
                vars(layer).pop(name, None)


def defer(head: nn.Module, forward_pass: ForwardPass | None) -> None:
    """Make the head return placeholders for its logits during ``forward_pass``, or with None compute them again."""
    units = [each for each in head.modules() if isinstance(each, FSDPModule)]
    is_freed = any(torch_internals.fsdp_reshards_after_forward(unit) for unit in units)
    for layer in head.modules():
        if isinstance(layer, FusedHead):
            layer.forward_pass, layer.is_fsdp_unit, layer.is_freed_after_forward = forward_pass, bool(units), is_freed


def _swap_class(layer: Any, old: type[nn.Linear], new: type[nn.Linear]) -> None:
    """Change the class of ``layer`` in place to ``new``, if it is exactly ``old`` or FSDP's subclass of ``old``.

    Any other subclass may compute anything, and is left alone.
    """
    kind = type(layer)
    if kind is old:
        layer.__class__ = new
    elif kind.__bases__ == (FSDPModule, old):  # as fully_shard derives it
        layer.__class__ = type(f"FSDP{new.__name__}", (FSDPModule, new), dict(vars(kind)))
    else:
        return
    for name, value in list(vars(layer).items()):  # accelerate's hooks keep the forward that they wrapped
        if isinstance(value, MethodType) and value.__func__ is old.forward:
            setattr(layer, name, MethodType(new.forward, layer))
