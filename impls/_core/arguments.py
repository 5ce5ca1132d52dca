"""The checks of a loss's arguments that need no other rank. ``width`` is the number of classes on this rank."""

import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from impls.kernels.options import DIVERGENCES, MASKED, Options, check_classes, contiguous_copy

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
REDUCTIONS = ("none", "mean", "sum")
BACKENDS = ("auto", "triton", "native", "torch")


@dataclass(kw_only=True)
class Keywords:
    """A loss's options as the caller passed them, not yet checked. The public losses document them."""

    temperature: float | Tensor = 1.0
    softcap: float | None = None
    validate: bool = False
    backend: str = "auto"
    ignore_index: int | None = None
    reduction: str = "none"
    label_smoothing: float = 0.0
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    z_loss: float = 0.0
    divergence: str = "forward_kl"
    beta: float = 0.5
    soft: bool = False  # the target holds probabilities
    with_entropy: bool = False
    with_softmax: bool = False
    with_predictions: bool = False
    chunk_size: int | None = None
    recompute: bool = False
    skip_ignored: bool | None = None


class LinearInputs(NamedTuple):
    """The arguments of the ``F.linear`` that would give this rank's logits."""

    hidden: Tensor  # [..., D]
    weight: Tensor  # [width, D]
    bias: Tensor | None  # [width]


def checked(
    rows: Tensor, columns: int | None, keywords: Keywords, vocab_start: int = 0, vocab_size: int | None = None
) -> Options:
    """Check the keywords, and convert them to the ``Options`` that the kernels take.

    ``rows`` are the logits or hidden states, ``[..., n]``. ``columns`` is the width of all shards together, or None if
    this rank cannot know it. Tensor options are copied, so the caller may change its own before backward.
    """
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record the losses in impls: use torch.compile or torch.export")
    if not 0 <= _number("label_smoothing", keywords.label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {keywords.label_smoothing}")
    if not 0 <= _number("z_loss", keywords.z_loss) < math.inf:
        raise ValueError(f"z_loss must be finite and at least 0, got {keywords.z_loss}")
    if keywords.softcap is not None:
        _check_divisor("softcap", keywords.softcap, rows.dtype)
    if keywords.reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {keywords.reduction!r}")
    if keywords.backend not in BACKENDS:
        raise ValueError(f"backend must be one of 'auto', 'triton', 'native', 'torch', got {keywords.backend!r}")
    if keywords.divergence not in DIVERGENCES:
        raise ValueError(f"divergence must be one of {', '.join(map(repr, DIVERGENCES))}, got {keywords.divergence!r}")
    if keywords.divergence == "jsd" and not 2.0**-126 <= _number("beta", keywords.beta) < 1:
        raise ValueError(
            f"beta must be above 0 and below 1, got {keywords.beta}: at 0 or 1 the JSD is always 0. "
            "Use divergence='forward_kl' or 'reverse_kl'"
        )
    check_integer("ignore_index", keywords.ignore_index)
    check_integer("vocab_size", vocab_size, least=1)
    temperature, token_temperature, class_weight = keywords.temperature, None, keywords.class_weight
    if isinstance(temperature, Tensor):
        token_temperature, temperature = _token_temperature(temperature, rows), 1.0
    else:
        _check_divisor("temperature", temperature, rows.dtype)
    if class_weight is not None:
        class_weight = _class_weight(class_weight, rows, vocab_size)
    if columns is not None:
        check_classes(columns, vocab_size, None if class_weight is None else len(class_weight))
    return Options(
        class_weight=class_weight,
        token_temperature=token_temperature,
        token_weight=None if keywords.token_weight is None else _token_weight(keywords.token_weight, rows),
        token_count=None,
        token_checksum=None,
        constants=None,
        hidden_sketch=None,
        label_smoothing=float(keywords.label_smoothing),
        temperature=float(temperature),
        softcap=0.0 if keywords.softcap is None else float(keywords.softcap),
        z_loss=float(keywords.z_loss),
        beta=float(keywords.beta),
        divergence=DIVERGENCES.index(keywords.divergence),
        ignore_index=0 if keywords.ignore_index is None else int(keywords.ignore_index),
        vocab_start=int(vocab_start),
        vocab_size=int(vocab_size or columns or 0),
        ignores=keywords.ignore_index is not None,
        soft=keywords.soft,
        with_entropy=keywords.with_entropy,
        with_softmax=keywords.with_softmax,
        with_predictions=bool(keywords.with_predictions),
        raises=True,
        checks_on_host=bool(keywords.validate) or rows.is_cpu,
        reduction=keywords.reduction,
        backend=keywords.backend,
        settings="",
        integer_settings=[],
        token_shape=[],
    )


def constant(tensor: Tensor) -> Tensor:
    """Detach a tensor so that it can be saved for backward. One made in inference mode must be copied for that."""
    needs_a_copy = not torch.compiler.is_compiling() and torch.is_grad_enabled() and tensor.is_inference()
    return tensor.clone() if needs_a_copy else tensor.detach()


def _token_temperature(temperature: Tensor, rows: Tensor) -> Tensor:
    """Check a temperature tensor, and return an fp64 copy with one value for each token, ``[tokens]``."""
    check_constant("temperature", temperature, rows.device)
    if temperature.ndim and temperature.shape != rows.shape[:-1]:
        raise ValueError(
            f"a temperature tensor must be a scalar or shaped as the target, {list(rows.shape[:-1])}, "
            f"got {list(temperature.shape)}"
        )
    return contiguous_copy(temperature.expand(rows.shape[:-1]), torch.float64).view(-1)


def _token_weight(token_weight: Tensor, rows: Tensor) -> Tensor:
    """Check the tokens' weights, which may be a mask of any dtype, and return an fp64 copy, ``[tokens]``."""
    if check_plain("token_weight", token_weight, rows.device).is_floating_point() or token_weight.is_complex():
        check_constant("token_weight", token_weight, rows.device)
    if token_weight.shape != rows.shape[:-1]:
        raise ValueError(
            f"token_weight must be shaped as the target, {list(rows.shape[:-1])}, got {list(token_weight.shape)}"
        )
    return contiguous_copy(token_weight, torch.float64).view(-1)


def _class_weight(class_weight: Tensor, rows: Tensor, vocab_size: int | None) -> Tensor:
    check_constant("class_weight", class_weight, rows.device)
    if class_weight.ndim != 1 or len(class_weight) < (vocab_size or 1):
        raise ValueError(
            "class_weight must be 1-D, with one entry for each class of the whole vocabulary, "
            f"got shape {list(class_weight.shape)}"
        )
    return contiguous_copy(class_weight, torch.float64)


def check_float(name: str, tensor: object, device: torch.device | None = None) -> None:
    tensor = check_plain(name, tensor, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must have dtype float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_constant(name: str, tensor: Tensor, device: torch.device) -> None:
    """Raise unless ``tensor`` is a floating tensor on ``device`` that needs no gradient."""
    check_float(name, tensor, device)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but the loss gives it none: detach it")


def check_ids(name: str, ids: Tensor, device: torch.device, what: str = "class ids") -> None:
    if check_plain(name, ids, device).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold {what} of dtype int32 or int64, got {ids.dtype}")


def check_rows(name: str, rows: Tensor, target: Tensor, target_name: str = "target") -> None:
    """Raise unless ``rows[..., n]`` is a floating tensor and ``target[...]`` holds a class id for each row."""
    check_float(name, rows)
    check_ids(target_name, target, rows.device)
    _check_tokens(name, rows, target_name, target)


def check_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, whose: str = "") -> None:
    """Raise unless ``weight[width, D]`` and ``bias[width]`` fit ``hidden[..., D]``. ``whose`` prefixes their names."""
    check_float(f"{whose}weight", weight, hidden.device)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{whose}weight must have shape [classes, {hidden.shape[-1]}] for hidden states {list(hidden.shape)}, "
            f"got {list(weight.shape)}"
        )
    if product_dtype(weight) != product_dtype(hidden):
        raise TypeError(
            f"{whose}hidden has dtype {hidden.dtype} and {whose}weight {weight.dtype}; outside autocast they must match"
        )
    if bias is not None:
        check_float(f"{whose}bias", bias, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{whose}bias must have shape [{len(weight)}], one for each row of the weight, got {list(bias.shape)}"
            )


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which ``F.linear`` would multiply this tensor, under the current autocast."""
    device = tensor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else tensor.dtype


def check_linear_teacher(teacher: LinearInputs, target: Tensor, width: int) -> None:
    """Raise unless the teacher has a hidden state for each token of ``target``, and a weight of ``width`` rows."""
    hidden, weight, bias = teacher
    check_float("teacher_hidden", hidden, target.device)
    if hidden.ndim == 0 or hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"teacher_hidden must have the student's leading axes, {list(target.shape)}, got {list(hidden.shape)}"
        )
    check_linear(hidden, weight, bias, "teacher_")
    if len(weight) != width:
        raise ValueError(f"teacher_weight must have the student's {width} classes on this rank, got {len(weight)}")


def check_candidates(candidates: Tensor, target: Tensor) -> None:
    check_ids("candidates", candidates, target.device)
    if candidates.ndim == 0 or candidates.shape[:-1] != target.shape or candidates.shape[-1] == 0:
        raise ValueError(
            f"candidates must have the tokens' shape, {list(target.shape)}, and then an axis of k, at least 1; "
            f"got {list(candidates.shape)}"
        )


def mask_as_ids(name: str, rows: Tensor, mask: Tensor | None) -> Tensor:
    """Encode a bool mask as an int64 target ``[...]``: 0 where it is true or None, and ``MASKED`` elsewhere.

    The kernels skip tokens by their target, so a loss that has no target passes its mask in this form.
    """
    check_float(name, rows)
    if rows.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, but is a scalar")
    if mask is None:
        return rows.new_zeros(rows.shape[:-1], dtype=torch.int64)
    if check_plain("mask", mask, rows.device).dtype != torch.bool:
        raise TypeError(f"mask must have dtype bool, got {mask.dtype}: for a mask of 0 and 1, pass mask.bool()")
    _check_tokens(name, rows, "mask", mask)
    return torch.where(mask, 0, MASKED).contiguous()


def _check_tokens(name: str, rows: Tensor, other_name: str, other: Tensor) -> None:
    if rows.ndim == 0 or tuple(rows.shape)[:-1] != other.shape:
        raise ValueError(
            f"{other_name} must have the shape of {name} without its last axis: "
            f"{name} is {list(rows.shape)}, {other_name} is {list(other.shape)}"
        )


def check_integer(name: str, value: int | None, least: int | None = None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def _check_divisor(name: str, value: float, dtype: torch.dtype) -> None:
    """Raise unless the value and its reciprocal are normal numbers in fp32, or in fp64 for fp64 input."""
    if not 0 < _number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    limit = 2.0**1022 if dtype == torch.float64 else 2.0**126
    if not 1 / limit <= value <= limit:
        raise ValueError(f"{name} must be between {1 / limit:.2g} and {limit:.2g} for {dtype} input, got {value}")


def _number(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value


def check_plain(name: str, tensor: object, device: torch.device | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if isinstance(tensor, DTensor):
        raise TypeError(f"{name} is a DTensor: pass this rank's part, from to_local(), or use mesh_cross_entropy")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or a nested one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on device {device}")
    return tensor
