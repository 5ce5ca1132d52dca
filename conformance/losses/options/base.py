"""The base class of options: keywords of a loss, such as ``temperature``, that transform the logits."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.tensors import Spec
from conformance.losses.tolerances.expected import Expected
from conformance.losses.tolerances.softmax import Logits


class Option(ABC):
    """A transform of the logits, together with its derivative and its rounding error."""

    name: str  # the keyword, and the word in `supports`
    spec: Spec | None = None  # set if the value can be a tensor, which a problem requests with True
    tensor_feature: str | None = None  # the word in `supports` for the tensor form, if it differs from `name`
    values: tuple[float | bool, ...]  # what `conformance fuzz` tries

    @abstractmethod
    def apply(self, z: Tensor, value: Any) -> Tensor:
        """Transform ``[tokens, columns]`` logits of any dtype, using differentiable torch ops."""

    @abstractmethod
    def carry(self, case: Case, logits: Logits, value: Any, roundoff: float) -> Logits:
        """Transform fp64 ``logits``, and update their error and derivative.

        ``roundoff`` is the relative error allowed for one arithmetic operation.
        """

    def draw(self, case: Case, rng: np.random.Generator) -> Array:
        """Draw the option's value as an array, with any token axes flattened to one."""
        raise NotImplementedError(f"the option {self.name} cannot be drawn as a tensor")

    def gradient(self, case: Case, to_logits: Tensor, tolerance: Tensor) -> Expected:
        """Return the expected gradient of the option's tensor.

        ``to_logits`` is the ``[tokens, columns]`` gradient of the untransformed logits, within ``tolerance``.
        """
        raise NotImplementedError(f"{self.name} has no gradient")
