"""Preparing a call's arguments to be compared between ranks, inside the collectives that the loss sends anyway.

``kernels/checksums.py`` has the comparison of all that must be equal. Hidden states need only be close, since each
rank's own arithmetic made them, so ``sketch`` stands for them.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from impls.kernels import torch_backend
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options

_SKETCHED_FEATURES = 64  # at least this many are read, at even distances
_CLOSE = 2**-5  # of a hidden state's norm: several roundings in bf16


def compared(options: Options, target: Tensor, temperature: float | Tensor, settings: Mapping[str, object]) -> Options:
    """Return options under which the ranks compare their arguments. ``settings`` are those that ``Options`` lacks.

    ``temperature`` is as the caller passed it, since a 0-d tensor is an option, and any other belongs to the tokens.
    """
    words, integers = [], []
    for name, value in settings.items():
        if isinstance(value, int) and not isinstance(value, bool):  # compiled code may know it only when it runs
            words.append(name + "={}")
            integers.append(value)
        else:
            words.append(f"{name}={value}")
    options = options._replace(
        settings=", ".join(words),
        integer_settings=integers,
        token_shape=list(target.shape),
        constants=options.class_weight,
    )
    if isinstance(temperature, Tensor) and temperature.ndim == 0:
        return with_constant(options, temperature.detach(), target.device)
    return options


def with_constant(options: Options, number: Tensor, device: torch.device) -> Options:
    """Return options under which the ranks compare this 0-d tensor too, which may be on the host."""
    added = torch.zeros(1, dtype=torch.float64, device=device) + number
    return options._replace(constants=added if options.constants is None else torch.cat([options.constants, added]))


def with_hidden_states(options: Options, hidden: Tensor, target: Tensor) -> Options:
    """Return options under which the ranks compare one more model's hidden states, ``[..., D]``."""
    added, earlier = sketch(hidden.detach(), target, options).unsqueeze(1), options.hidden_sketch
    return options._replace(hidden_sketch=added if earlier is None else torch.cat([earlier, added], 1))


@Op
def sketch(hidden: Tensor, target: Tensor, options: Options) -> Tensor:
    """Reduce ``hidden[..., D]`` to fp64 ``[tokens, 2]``: a norm and a fixed projection, or NaN for an ignored token."""
    check_memory("the hidden states", hidden)
    features = hidden[..., :: max(1, hidden.shape[-1] // _SKETCHED_FEATURES)].float()
    direction = torch.arange(features.shape[-1], dtype=torch.float32, device=hidden.device).cos()
    both = torch.stack([torch.linalg.vector_norm(features, dim=-1), (features * direction).sum(-1)], -1)
    return both.reshape(-1, 2).double().where(torch_backend.kept_tokens(target, options).unsqueeze(-1), math.nan)


@sketch.register_fake
def _(hidden: Tensor, target: Tensor, options: Options) -> Tensor:
    return hidden.new_empty(target.numel(), 2, dtype=torch.float64)


def hidden_states_match(sketches: Tensor) -> Tensor:
    """Return whether every rank's sketch in ``[ranks, ..., 2]`` is close to the first rank's. NaN is close to any."""
    return ~((sketches - sketches[0]).abs() > _CLOSE * sketches[0, ..., :1]).any()
