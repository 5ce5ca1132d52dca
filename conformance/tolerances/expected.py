"""What a returned value or a gradient must be: the reference's answer, and the tolerance around it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.tensors import Axis, Spec
from conformance.tolerances import rounding


@dataclass(frozen=True)
class Expected:
    """A whole tensor. The bound leaves out the rounding of the result to a 16-bit dtype."""

    value: Tensor
    tolerance: Tensor
    overflow: Tensor | None = None  # PyTorch's own result, of which non-finite entries are accepted too
    judged: Tensor | None = None  # where the value is defined, if not everywhere
    roundings: int = 2  # how many 16-bit roundoffs a 16-bit result adds
    lenient: Tensor | None = None  # where any NaN or infinity is accepted
    interchangeable: Tensor | None = None  # the elements of a row that may come in any order

    def is_sound(self) -> bool:
        """An infinite or NaN bound would pass anything."""
        sound = self.tolerance.isfinite() | ~self.value.isfinite()
        return bool((sound if self.judged is None else sound | ~self.judged).all())

    def relaxed(self, spec: Spec, tokens: Tensor) -> "Expected":
        """For inputs that are not all finite; ``tokens`` are those that this may reach.

        Correct losses differ in how far a NaN spreads, and in whether it shows as NaN or as an infinity. So a token's
        result must be non-finite where PyTorch's is, and its gradient somewhere in its row.
        What is finite must be right.
        """
        finite = self.value.isfinite()
        if spec.returned and Axis.CLASSES not in spec.axes:
            return self.allowing_non_finite(~finite)
        reached = tokens.reshape(*tokens.shape, 1) if spec.has_tokens else tokens.any()
        return replace(self.allowing_non_finite(reached), judged=finite & (self.tolerance.isfinite() | ~reached))

    def allowing_non_finite(self, where: Tensor) -> "Expected":
        where = where.expand(self.value.shape)
        return replace(self, lenient=where if self.lenient is None else self.lenient | where)

    def arranged_as(self, got: Tensor) -> "Expected":
        """With its interchangeable elements in the order of size that ``got`` has."""
        assert self.interchangeable is not None
        places, sources = (
            each.nan_to_num().masked_fill(~self.interchangeable, math.inf).argsort(stable=True)
            for each in (got, self.value)
        )
        value, tolerance = (each.scatter(-1, places, each.gather(-1, sources)) for each in (self.value, self.tolerance))
        return replace(self, value=value, tolerance=tolerance)

    def times(self, factor: float) -> "Expected":
        if factor == 1:
            return self
        overflow = None if self.overflow is None else self.overflow * factor
        return replace(self, value=self.value * factor, tolerance=self.tolerance * factor, overflow=overflow)


def twice_error(own: Tensor, exact: Tensor) -> Tensor:
    """What is allowed for PyTorch's own error."""
    return 2 * (own - exact).abs().nan_to_num(0, 0) if own is not exact else torch.zeros_like(exact)


def overflows(own: Tensor, exact: Tensor) -> Tensor:
    """Where PyTorch's own result is not finite, though the exact one is."""
    return exact.isfinite() & ~own.isfinite()


def per_token(case: Case, exact: Tensor, own: Tensor, tolerance: Tensor, judged: Tensor | None = None) -> Expected:
    shape = (*case.tokens, *exact.shape[1:])
    tolerance = tolerance + twice_error(own, exact)
    return Expected(exact.reshape(shape), tolerance.reshape(shape), own.reshape(shape), judged)


def reduced(case: Case, exact: Tensor, own: Tensor, tokens: Expected, divisor: Tensor) -> Expected:
    """The mean or sum of ``tokens``, given as PyTorch reduces them once."""
    copies = case.problem.copies
    summing = 4 * rounding.unit(case) * max(1, math.sqrt(tokens.value.numel() * copies) / 8) * tokens.value.abs()
    tolerance = ((tokens.tolerance + summing).sum() / divisor).nan_to_num(0, 0) + twice_error(own, exact)
    times = copies if case.problem.reduction == "sum" else 1
    # Each token's loss, the sum, the count and their quotient may all be rounded.
    return Expected(exact * times, tolerance * times, own * times, roundings=4)


def into_a_product(case: Case, gradient: Tensor, tolerance: Tensor) -> Tensor:
    """The bound of the logits' gradient as a factor: it may be rounded to 16 bits, and so may autocast's other one."""
    roundings = 4 if rounding.autocasts(case) or not case.narrow_dtype else 2
    underflow = rounding.smallest(case) * (gradient != 0).double()
    return tolerance + roundings * rounding.narrow_unit(case) * gradient.abs() + underflow


def over_tokens(case: Case, gradient: Tensor, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    """The logits' gradient and its tolerance, as terms of a sum over all tokens."""
    copies = case.problem.copies
    # Autograd adds each later micro-batch's share to a parameter's gradient in the parameter's own dtype.
    accumulating = rounding.narrow_unit(case) * (case.problem.micro_batches - 1)
    adding = (rounding.product_unit(case, len(gradient) * copies) + accumulating) * gradient.abs()
    return gradient * copies, (into_a_product(case, gradient, tolerance) + adding) * copies
