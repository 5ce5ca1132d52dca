"""A case's tensors. Each is described once; splitting, placing, watching and judging it follow from that."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.cases.patterns import Array
from conformance.core.declaration import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {short: getattr(torch, long) for short, long in DTYPES.items()}


class Axis(enum.Enum):
    TOKENS = enum.auto()  # all the token axes, however many
    CLASSES = enum.auto()  # split as the logits' columns are
    WHOLE = enum.auto()  # never split


PER_TOKEN = (Axis.TOKENS,)
PER_LOGIT = (Axis.TOKENS, Axis.CLASSES)


@dataclass(frozen=True)
class Spec:
    name: str
    axes: tuple[Axis, ...]
    differentiable: bool = False
    returned: bool = False
    keyword: bool = False  # how an input is passed
    factor: bool = False  # logits, or a factor of theirs: these take the problem's `memory`
    partial: bool = False  # each shard of the classes has a term of this result, or of this input's gradient
    constant: bool = False  # it requires a gradient, and must get none

    @property
    def has_tokens(self) -> bool:
        return self.axes[:1] == PER_TOKEN

    @property
    def label(self) -> str:
        """For what is judged under its name."""
        return self.name if self.returned else f"gradient of the {self.name}"


@dataclass(frozen=True)
class Inputs:
    """Unsharded, on the CPU, with the classes last. The ranks and the reference make the same bits from a seed."""

    tensors: dict[str, Tensor]  # by the name of their spec
    options: dict[str, Any]  # the keywords that are no tensors
    upstream: dict[str, Tensor]  # by returned value
    kept: Tensor  # bool, for each token: whether it has a loss
    ids: Tensor | None = None  # int64: the class that each token's logits should predict, if there is one
    shares: Tensor | None = None  # of each token in a mean, where a guess at a fault has other than the right ones

    def option(self, name: str) -> Any:
        return self.tensors.get(name, self.options.get(name))


def rounded(array: Array, dtype: str) -> Tensor:
    """What is finite stays so."""
    limit = torch.finfo(TORCH_DTYPES[dtype]).max
    return torch.from_numpy(np.where(np.isinf(array), array, np.clip(array, -limit, limit))).to(TORCH_DTYPES[dtype])
