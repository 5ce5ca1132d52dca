"""What a returned value or a gradient must be: the reference's answer, and the tolerance around it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Axis, Spec
from conformance.losses.tolerances import rounding


@dataclass(frozen=True)
class Expected:
    """The reference value of one unsharded result or gradient, with an absolute tolerance for each element.

    The tolerance leaves out the final rounding of the result to a 16-bit dtype; see ``roundings``.
    """

    value: Tensor
    tolerance: Tensor
    overflow: Tensor | None = None  # PyTorch's own result, of which non-finite entries are accepted too
    judged: Tensor | None = None  # where the value is defined, if not everywhere
    roundings: int = 2  # how many 16-bit roundoffs a 16-bit result adds
    lenient: Tensor | None = None  # where any NaN or infinity is accepted
    interchangeable: Tensor | None = None  # the elements of a row that may come in any order
    accepted: Tensor | None = None  # for class ids: a mask ``[..., classes]`` of those that are as right as ``value``
    usual_faults: Mapping[str, Tensor] = field(
        default_factory=dict
    )  # for class ids: what each would give, by its words

    def is_sound(self) -> bool:
        """Return whether each judged, finite value has a finite tolerance. Any other tolerance would pass anything."""
        sound = self.tolerance.isfinite() | ~self.value.isfinite()
        return bool((sound if self.judged is None else sound | ~self.judged).all())

    def relaxed(self, spec: Spec, tokens: Tensor) -> "Expected":
        """Return a copy for inputs with a NaN or an infinity, which may affect the tokens in the mask ``tokens``.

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
        """Return a copy that also accepts NaN and infinities wherever the bool mask ``where`` is set."""
        where = where.expand(self.value.shape)
        return replace(self, lenient=where if self.lenient is None else self.lenient | where)

    def arranged_as(self, got: Tensor) -> "Expected":
        """Return a copy in which each row's ``interchangeable`` elements (tied classes) are ordered as in ``got``."""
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
    """Return twice the error of PyTorch's result ``own`` against the fp64 ``exact``, or 0 where that is not finite."""
    return 2 * (own - exact).abs().nan_to_num(0, 0) if own is not exact else torch.zeros_like(exact)


def overflows(own: Tensor, exact: Tensor) -> Tensor:
    """Return a mask of where PyTorch's result ``own`` is not finite, although the fp64 ``exact`` is."""
    return exact.isfinite() & ~own.isfinite()


def per_token(case: Case, exact: Tensor, own: Tensor, tolerance: Tensor, judged: Tensor | None = None) -> Expected:
    """Build the expectation for a ``[tokens, ...]`` tensor: restore the token axes, and allow for PyTorch's error.

    ``exact`` is the fp64 reference, and ``own`` is PyTorch's result in the case's dtype.
    """
    shape = (*case.tokens, *exact.shape[1:])
    tolerance = tolerance + twice_error(own, exact)
    return Expected(exact.reshape(shape), tolerance.reshape(shape), own.reshape(shape), judged)


def reduced(
    case: Case, exact: Tensor, own: Tensor, tokens: Expected, divisor: Tensor, shares: Tensor | None, roundoff: float
) -> Expected:
    """Build the expectation for a mean or sum of the per-token losses ``tokens``.

    ``exact`` and ``own`` are the reduced loss in fp64 and from PyTorch in the case's dtype, before the tokens are
    repeated ``Problem.copies`` times. ``divisor`` is the mean's denominator, or 1 for a sum. If the tokens weigh
    differently, their weights ``shares[tokens]`` take its place, and may have a relative error of ``roundoff``.
    """
    copies = case.problem.copies
    summing = 4 * rounding.unit(case) * max(1, math.sqrt(tokens.value.numel() * copies) / 8) * tokens.value.abs()
    summing = summing + 4 * rounding.softmax_unit(case) * tokens.value.abs()  # its sums are in 16 bits too
    each = (tokens.tolerance + summing).reshape(-1)
    total = (
        each.sum() / divisor if shares is None else ((each + roundoff * tokens.value.abs().flatten()) * shares).sum()
    )
    tolerance = total.nan_to_num(0, 0) + twice_error(own, exact)
    times = copies if case.problem.reduction == "sum" else 1
    # Each token's loss, the sum, the count and their quotient may all be rounded.
    found = Expected(exact * times, tolerance * times, own * times, roundings=4)
    # Where the count overflows too, PyTorch's order of operations decides between an infinity and NaN.
    count_overflows = case.narrow_dtype == "fp16" and divisor > torch.finfo(torch.float16).max
    return found.allowing_non_finite(~own.isfinite()) if count_overflows else found


def into_a_product(case: Case, gradient: Tensor, tolerance: Tensor) -> Tensor:
    """Return the tolerance of the logits' gradient as an operand of a matrix product.

    The gradient may first be rounded to 16 bits, and under autocast the other operand may be too.
    """
    roundings = 4 if rounding.autocasts(case) or not case.narrow_dtype else 2
    underflow = rounding.smallest(case) * (gradient != 0).double()
    return tolerance + roundings * rounding.narrow_unit(case) * gradient.abs() + underflow


def over_tokens(case: Case, gradient: Tensor, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``[tokens, columns]`` terms, and their tolerances, for summing the logits' gradient over the tokens.

    Both are multiplied by ``Problem.copies``. The tolerances include the rounding of the sum.
    """
    copies = case.problem.copies
    # Autograd adds each later micro-batch's share to a parameter's gradient in the parameter's own dtype.
    accumulating = rounding.narrow_unit(case) * (case.problem.micro_batches - 1)
    adding = (rounding.product_unit(case, len(gradient) * copies) + accumulating) * gradient.abs()
    return gradient * copies, (into_a_product(case, gradient, tolerance) + adding) * copies
