"""How each framework lays out the parameters that it keeps as plain slices or in flat buffers.

Each module here has ``read(modules)``. Given a model's modules by their paths, it yields each parameter that its
framework has laid out, with this rank's parts of it. It sends no collective, and does not import the framework.
"""

from collections import defaultdict

from torch import Tensor, nn

from ..parts import Part
from . import deepspeed, fsdp1, megatron

Named = list[tuple[list[str] | None, Part]]  # each part with its parameter's paths, unless they are the module's own


def read(modules: list[tuple[str, nn.Module]]) -> dict[int, Named]:
    """Return this rank's parts of each parameter that a framework has laid out, by the id of that parameter."""
    found = defaultdict[int, Named](list)
    for layout in (deepspeed, fsdp1, megatron):
        for parameter, paths, parts in layout.read(modules):
            found[id(parameter)] += [(paths, part) for part in parts]
    return found


def is_trained_by_framework(parameter: Tensor) -> bool:
    """Return whether a framework trains the parameter, though its optimizer may hold other tensors."""
    return parameter.requires_grad and any(hasattr(parameter, mark) for mark in (*deepspeed.MARKS, "main_grad"))
