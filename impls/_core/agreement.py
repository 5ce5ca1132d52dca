"""Preparing a call's arguments to be compared between ranks, inside the collectives that the loss sends anyway.

``kernels/checksums.py`` has the comparison of all that must be equal. A fused loss's hidden states need only be
close, and ``linear_agreement.py`` compares them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from impls.kernels import checksums
from impls.kernels.options import Options


def compared(options: Options, target: Tensor, temperature: float | Tensor, settings: Mapping[str, object]) -> Options:
    """Add to ``options`` the values that the ranks will compare by checksum, and return the new options.

    ``settings`` are the call's other keywords, by name. Of ``temperature``, only a 0-d tensor is added here.
    """
    words, integers = [], []
    if options.token_weight is not None:
        words, options = ["a token_weight"], checksums.including(options, options.token_weight)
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
    """Return ``options`` with the 0-d ``number``, which may be on the CPU, added to what the ranks compare."""
    added = torch.zeros(1, dtype=torch.float64, device=device) + number
    return options._replace(constants=added if options.constants is None else torch.cat([options.constants, added]))
