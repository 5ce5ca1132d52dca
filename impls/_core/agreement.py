"""Preparing a call's arguments to be compared between ranks, inside the collectives that the loss sends anyway.

``kernels/checksums.py`` has the comparison of all that must be equal. A fused loss's hidden states need only be
close, and ``linear_schedule.py`` compares them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from impls.kernels.options import Options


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
