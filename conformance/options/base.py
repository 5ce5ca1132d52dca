"""What an option is: a step on the logits, with its value, its slope and its error together."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.patterns import Array
from conformance.cases.tensors import Spec
from conformance.tolerances.expected import Expected
from conformance.tolerances.softmax import Logits


class Option(ABC):
    name: str  # the keyword, and the word in `supports`
    spec: Spec | None = None  # if it can be a tensor, which a problem asks for by True
    tensor_feature: str | None = None  # the word in `supports` for that form, if it has its own
    values: tuple[float | bool, ...]  # what `conformance fuzz` tries

    @abstractmethod
    def apply(self, z: Tensor, value: Any) -> Tensor:
        """On ``[tokens, columns]``, in any dtype and by ops that autograd knows."""

    @abstractmethod
    def carry(self, case: Case, logits: Logits, value: Any, step: float) -> Logits:
        """The same in fp64, with the errors. One step of arithmetic errs by ``step``, relatively."""

    def draw(self, case: Case, rng: np.random.Generator) -> Array:
        """The tensor, with any tokens flat."""
        raise NotImplementedError(f"{self.name} has no form as a tensor")

    def gradient(self, case: Case, to_logits: Tensor, tolerance: Tensor) -> Expected:
        """Of a differentiable tensor, from that of the logits as given."""
        raise NotImplementedError(f"{self.name} has no gradient")
