"""The options that all the losses share, and every check that needs no other rank."""

import math
import numbers
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
REDUCTIONS = ("none", "mean", "sum")


@dataclass(frozen=True)
class Options:
    label_smoothing: float = 0.0
    class_weight: Tensor | None = None
    ignore_index: int | None = -100
    reduction: str = "none"
    vocab_size: int | None = None
    temperature: float | Tensor = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    backend: str = "auto"

    def check(self, rows: Tensor, columns: int | None = None) -> None:
        """Raise unless these options suit logits or hidden states like ``rows``, with ``columns`` in all if known."""
        tokens, device = tuple(rows.shape[:-1]), rows.device
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot record the losses in impls: use torch.compile or torch.export")
        if not 0 <= _number("label_smoothing", self.label_smoothing) <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, got {self.label_smoothing}")
        if not 0 <= _number("z_loss", self.z_loss) < math.inf:
            raise ValueError(f"z_loss must be finite and at least 0, got {self.z_loss}")
        if self.softcap is not None:
            _check_divisor("softcap", self.softcap, rows.dtype)
        if self.reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {self.reduction!r}")
        check_integer("ignore_index", self.ignore_index)
        check_integer("vocab_size", self.vocab_size, least=1)
        if isinstance(self.temperature, Tensor):
            check_constant("temperature", self.temperature, device)
            if self.temperature.ndim and tuple(self.temperature.shape) != tokens:
                raise ValueError(
                    f"a temperature tensor must be a scalar or shaped as the target, {list(tokens)}, "
                    f"got {list(self.temperature.shape)}"
                )
        else:
            _check_divisor("temperature", self.temperature, rows.dtype)
        if self.class_weight is not None:
            check_constant("class_weight", self.class_weight, device)
            if self.class_weight.ndim != 1 or len(self.class_weight) < (self.vocab_size or 1):
                raise ValueError(
                    "class_weight must be 1-D, with one entry for each class of the whole vocabulary, "
                    f"got shape {list(self.class_weight.shape)}"
                )
        if columns is not None:
            check_classes(columns, self.vocab_size, None if self.class_weight is None else len(self.class_weight))


def check_classes(columns: int, vocab_size: int | None, weights: int | None) -> None:
    """Raise unless all shards' ``columns`` hold ``vocab_size`` classes, with one of the ``weights`` each."""
    if columns == 0:
        raise ValueError("the logits have no classes: their class axis is empty")
    if vocab_size is not None and vocab_size > columns:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have only {columns} columns in all")
    if weights is not None and weights != columns and weights != vocab_size:
        raise ValueError(
            f"class_weight has {weights} entries, but the whole vocabulary has {vocab_size or columns} classes: "
            "every rank passes all of them"
        )


def check_float(name: str, tensor: object, device: torch.device | None = None) -> None:
    tensor = _plain_tensor(name, tensor, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must have dtype float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_constant(name: str, tensor: Tensor, device: torch.device) -> None:
    check_float(name, tensor, device)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but the loss gives it none: detach it")


def check_rows(name: str, rows: Tensor, target: Tensor) -> None:
    """Raise unless ``rows[..., n]`` has a class id in ``target[...]`` for each row."""
    check_float(name, rows)
    _plain_tensor("target", target, rows.device)
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target must hold class ids of dtype int32 or int64, got {target.dtype}")
    if rows.ndim == 0 or rows.shape[:-1] != target.shape:
        raise ValueError(
            f"target must have the shape of {name} without its last axis: "
            f"{name} is {list(rows.shape)}, target is {list(target.shape)}"
        )


def check_integer(name: str, value: int | None, least: int | None = None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def _check_divisor(name: str, value: float, dtype: torch.dtype) -> None:
    """Both it and its reciprocal must be normal numbers in the arithmetic that ``dtype`` gets."""
    if not 0 < _number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    limit = 2.0**1022 if dtype == torch.float64 else 2.0**126
    if not 1 / limit <= value <= limit:
        raise ValueError(f"{name} must be between {1 / limit:.2g} and {limit:.2g} for {dtype} input, got {value}")


def _number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value


def _plain_tensor(name: str, tensor: object, device: torch.device | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if isinstance(tensor, DTensor):
        raise TypeError(f"{name} is a DTensor: pass this rank's part, from to_local(), or use mesh_cross_entropy")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or a nested one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on device {device}")
    return tensor
