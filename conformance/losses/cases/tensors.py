"""Descriptions (``Spec``) and values (``Inputs``) of a case's tensors."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.core.declaration import DTYPES
from conformance.losses.cases.patterns import Array

TORCH_DTYPES: dict[str, torch.dtype] = {short: getattr(torch, long) for short, long in DTYPES.items()}


class Axis(enum.Enum):
    TOKENS = enum.auto()  # all the token axes, however many
    CLASSES = enum.auto()  # split as the logits' columns are
    WHOLE = enum.auto()  # never split


PER_TOKEN = (Axis.TOKENS,)
PER_LOGIT = (Axis.TOKENS, Axis.CLASSES)


@dataclass(frozen=True)
class Spec:
    """The name and axes of one input or result of a loss, and how the suite must split, pass and compare it."""

    name: str
    axes: tuple[Axis, ...]
    differentiable: bool = False
    returned: bool = False
    keyword: bool = False  # whether the input is passed by keyword
    factor: bool = False  # the logits, or an input that makes them; laid out as `Problem.memory` says
    partial: bool = False  # this result, or this input's gradient, must be summed over the class shards
    constant: bool = False  # the input has requires_grad=True, but must receive no gradient
    integer: bool = False  # this result holds class ids
    last_axis: str = "feature"  # what messages call an index along an axis that is never split

    @property
    def has_tokens(self) -> bool:
        return self.axes[:1] == PER_TOKEN

    @property
    def label(self) -> str:
        """The name in messages of what is judged: the result itself, or the gradient of an input."""
        return self.name if self.returned else f"gradient of the {self.name}"


PREDICTIONS = Spec("predictions", PER_TOKEN, returned=True, integer=True)


@dataclass(frozen=True)
class Inputs:
    """The inputs of one call: unsharded, on the CPU, with the classes last.

    The ranks and the reference each build bit-identical inputs from the seed.
    """

    tensors: dict[str, Tensor]  # by the name of their spec
    options: dict[str, Any]  # the keywords that are not tensors
    upstream: dict[str, Tensor]  # by returned value
    kept: Tensor  # bool, for each token: whether it has a loss
    ids: Tensor | None = None  # int64: the class that each token's logits should predict, if there is one
    shares: Tensor | None = None  # each token's weight in the mean, if a fault hypothesis overrides it

    def option(self, name: str) -> Any:
        """Return the value of a keyword option, tensor or not, or None if the case does not use it."""
        return self.tensors.get(name, self.options.get(name))


def rounded(array: Array, dtype: str) -> Tensor:
    """Convert ``array`` to a tensor of ``dtype``, clamping finite values so that none overflows to infinity."""
    limit = torch.finfo(TORCH_DTYPES[dtype]).max
    return torch.from_numpy(np.where(np.isinf(array), array, np.clip(array, -limit, limit))).to(TORCH_DTYPES[dtype])
