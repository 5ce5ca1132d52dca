"""What each returned value and gradient must be: the oracle's answer, and the bound around it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.inputs import TORCH_DTYPES, Inputs
from conformance.judge import oracle, tolerance


@dataclass(frozen=True)
class Expected:
    """A whole tensor. The bound leaves out the rounding of the result to a 16-bit dtype."""

    value: Tensor
    bound: Tensor
    overflow: Tensor | None = None  # PyTorch's own result, of which non-finite entries are accepted too
    judged: Tensor | None = None  # where the value is defined, if not everywhere
    roundings: int = 2  # how many 16-bit roundoffs a 16-bit result adds

    def __post_init__(self) -> None:
        # An infinite or NaN bound would pass anything.
        if not (self.bound.isfinite() | ~self.value.isfinite()).all():
            raise AssertionError("the bound is not finite where the value is; this is a fault of the suite")


def expect(case: Case, inputs: Inputs, strict: bool = False, device: str = "cpu") -> dict[str, Expected]:
    """By returned value and by input. Unless ``strict``, twice PyTorch's own error is allowed as well."""
    raw = oracle.raw_logits(inputs)
    exact = oracle.solve(case, inputs, raw, torch.float64)
    bounds = tolerance.bounds(case, inputs, raw, strict)
    own = exact
    if not strict and case.dtype != "fp64":
        own = oracle.solve(case, inputs, raw, TORCH_DTYPES[case.narrow_dtype or case.dtype], device)

    expected = {}
    for name in case.returns:
        value, bound, theirs = exact.outputs[name], bounds.outputs[name], own.outputs[name]
        if name == "loss" and case.reduction != "none":
            each = bound + _twice_error(own.token_losses, exact.token_losses)
            summing = 4 * tolerance.unit(case) * max(1, math.sqrt(len(bound)) / 8) * exact.token_losses
            bound = ((each + summing).sum() / oracle.denominator(case, inputs)).nan_to_num(0, 0)
            # Each token's loss, the sum, the count and their quotient may all be rounded.
            expected[name] = Expected(value, bound + _twice_error(theirs, value), theirs, roundings=4)
            continue
        shape = (*case.tokens, *value.shape[1:])
        judged = oracle.kept(case, inputs).reshape(case.tokens) if name in ("log_probs", "entropy") else None
        bound = bound + _twice_error(theirs, value)
        expected[name] = Expected(value.reshape(shape), bound.reshape(shape), theirs.reshape(shape), judged)

    gradient, bound = exact.gradient, bounds.gradient + _twice_error(own.gradient, exact.gradient)
    if "logits" in inputs.tensors:
        shape = inputs.tensors["logits"].shape
        expected["logits"] = Expected(gradient.reshape(shape), bound.reshape(shape), own.gradient.reshape(shape))
    return expected | _products(case, inputs, gradient, bound)


def _twice_error(own: Tensor, exact: Tensor) -> Tensor:
    return 2 * (own - exact).abs().nan_to_num(0, 0) if own is not exact else torch.zeros_like(exact)


def _products(case: Case, inputs: Inputs, gradient: Tensor, bound: Tensor) -> dict[str, Expected]:
    """The gradients that are sums over the logits' gradient: of the hidden states, weight and bias."""
    tensors = {name: tensor.double() for name, tensor in inputs.tensors.items() if name != "logits"}
    if not tensors:
        return {}
    narrow, (count, columns) = tolerance.narrow_unit(case), gradient.shape
    # The logits' gradient may be rounded to 16 bits on its way into a product; so may autocast's factors.
    roundings = 2 if case.narrow_dtype == case.dtype else 4
    tiny = tolerance.smallest(TORCH_DTYPES[case.narrow_dtype or case.dtype])
    bound = bound + roundings * narrow * gradient.abs() + tiny * (gradient != 0)
    over_tokens = bound + tolerance.product_unit(case, count) * gradient.abs()
    expected = {}
    if "bias" in tensors:
        expected["bias"] = Expected(gradient.sum(0), over_tokens.sum(0))
    if "hidden" in tensors:
        hidden, weight = tensors["hidden"], tensors["weight"]
        rows = hidden.reshape(count, hidden.shape[-1])
        expected["weight"] = Expected(gradient.T @ rows, over_tokens.T @ rows.abs())
        # Each rank's share may be rounded, and rounded again as the all-reduce adds it.
        relative = tolerance.product_unit(case, columns) + narrow * case.world_size
        over_classes = (bound + relative * gradient.abs()) @ weight.abs() + tiny * case.world_size
        expected["hidden"] = Expected((gradient @ weight).reshape(hidden.shape), over_classes.reshape(hidden.shape))
    return expected
