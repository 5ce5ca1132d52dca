"""The error bound: how far a correct loss that accumulates in fp32 can be from the exact value.

``docs/checks.md`` gives the formulas. Tensors here are fp64, with the tokens flattened to ``[N]``.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.inputs import TORCH_DTYPES, Inputs
from conformance.judge import oracle

FP32_UNIT = 2.0**-24
# 256 roundoffs, not one: the oracle is itself fp64, so its own sums' error must fit in the bound too.
FP64_UNIT = 2.0**-45
# In units of 4 roundoffs, for a GPU's fast functions: near 1, its exp errs by 4 and its log by up to 6.
APPROXIMATIONS = 3


@dataclass(frozen=True)
class Bounds:
    outputs: dict[str, Tensor]  # per token, or per element for the softmax; before any reduction
    gradient: Tensor  # [N, columns], to the logits before any option acts


def unit(case: Case) -> float:
    return FP64_UNIT if case.dtype == "fp64" else FP32_UNIT


def narrow_unit(case: Case) -> float:
    """The roundoff of the 16-bit dtype that a correct loss may round to here, or 0."""
    return torch.finfo(TORCH_DTYPES[case.narrow_dtype]).eps / 2 if case.narrow_dtype else 0.0


def smallest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def product_unit(case: Case, terms: int) -> float:
    """The error of a sum of this many products, relative to the sum of their magnitudes."""
    # The worst case, which a matrix product does reach: terms that are all alike round the same way each time.
    return unit(case) * max(4, terms)


def bounds(case: Case, inputs: Inputs, raw: Tensor, strict: bool) -> Bounds:
    u, classes, options = unit(case), case.real_classes, inputs.options
    z, z_error, slope, slope_error = _logits(case, inputs, raw, strict)
    peak, lse = z.amax(1, keepdim=True), z.logsumexp(1, keepdim=True)
    log_p = z.log_softmax(1)
    p, depth = log_p.exp(), _magnitude(log_p)
    summing = ((1 - p.amax(1, keepdim=True)) / u).clamp(max=2 + math.sqrt(classes) / 8)
    size = torch.maximum(lse.abs(), peak.abs()) + APPROXIMATIONS + summing

    # What the logits' own errors do to the log-sum and to each probability, without linearising.
    lse_shift = p_shift = z.new_zeros(())
    if z_error.ndim:
        lse_shift = (log_p + z_error).logsumexp(1, keepdim=True).clamp(min=0)
        p_shift = (log_p + z_error + lse_shift).clamp(max=0).exp() - p
    lse_error = 4 * u * size + lse_shift
    log_p_error = lse_error + 4 * u * depth + z_error
    floor = torch.finfo(torch.float64 if case.dtype == "fp64" else torch.float32).smallest_normal
    p_error = (4 * u * p * (size + depth) + p_shift).clamp(max=2) + floor  # past that it is no probability

    outputs = {"softmax": F.pad(p_error, (0, raw.shape[1] - classes))} if "softmax" in case.returns else {}
    error, magnitude = torch.zeros_like(z), torch.zeros_like(z)
    upstream = {name: value.double().abs().reshape(-1, 1) for name, value in inputs.upstream.items()}
    live = oracle.kept(case, inputs)[:, None]

    def cross_entropy(name: str, hard: Tensor, spread: Tensor | None, z_loss: float, divisor: float) -> None:
        q = hard if spread is None else hard + spread
        mass = q.sum(1, keepdim=True)
        bound = mass * lse_error + (q * (4 * u * depth + z_error)).sum(1, keepdim=True)
        on_p, on_p_error = mass, torch.zeros_like(mass)
        if spread is not None:
            bound += 4 * u * (spread * _magnitude(z)).sum(1, keepdim=True)
            on_p_error = 4 * u * mass * classes / 16
        if z_loss:
            bound += z_loss * (2 * lse.abs() + lse_error) * lse_error * live
            on_p, on_p_error = (
                on_p + 2 * z_loss * lse.abs() * live,
                on_p_error + 2 * z_loss * lse_error * live,
            )
        outputs[name] = bound[:, 0]
        if name in upstream and divisor:
            g = upstream[name] / divisor
            error.add_(g * (on_p * p_error + on_p_error * (p + p_shift) + 4 * u * q))
            magnitude.add_(g * (on_p * p + q))

    if case.targets == "soft":
        labels = inputs.target.double().reshape(z.shape)
    else:
        ids = inputs.target.reshape(-1, 1).long() * live
        labels = torch.zeros_like(z).scatter_(1, ids, live.double())
    if "loss" in case.returns:
        eps, weight = oracle.smoothing(case), options.get("class_weight", z.new_ones(())).double()
        hard, spread = labels * (weight * (1 - eps)), (live * weight * eps / classes) if eps else None
        if case.targets == "soft":
            hard, spread = torch.zeros_like(z), hard if spread is None else hard + spread
        cross_entropy("loss", hard, spread, options.get("z_loss", 0), float(oracle.denominator(case, inputs)))
    if "log_probs" in case.returns:
        cross_entropy("log_probs", labels, None, 0, 1)
    if "entropy" in case.returns:
        entropy = (p * depth).sum(1, keepdim=True)
        # As lse - sum(p * z) it cancels at the logits' size; as -sum(p * log p) each p carries its error.
        # Fast exponentials flush a subnormal p to 0, which loses p itself and no more.
        p_loss = p_error - floor + p.clamp(max=floor)
        bound = lse_error + (p_loss * depth + (p + p_shift) * log_p_error).sum(1, keepdim=True)
        outputs["entropy"] = bound[:, 0]
        if "entropy" in upstream:
            g = upstream["entropy"]
            error += g * (p_loss * (depth + entropy) + (p + p_shift) * (log_p_error + bound) + floor)
            magnitude += g * p * (depth + entropy)

    gradient = error * (slope + slope_error) + magnitude * slope_error + floor * live
    return Bounds(outputs, F.pad(gradient, (0, raw.shape[1] - classes)))


def _magnitude(values: Tensor) -> Tensor:
    """``|values|``, but 0 on masked columns, where it only ever multiplies a probability of 0."""
    return values.abs().nan_to_num(posinf=0)


def _logits(case: Case, inputs: Inputs, raw: Tensor, strict: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The real columns after the options, their slope to the raw logits, and the error in each."""
    classes, options, tensors = case.real_classes, inputs.options, inputs.tensors
    z = raw[:, :classes]
    error, slope, slope_error = z.new_zeros(()), z.new_ones(()), z.new_zeros(())
    # An option applied to 16-bit logits may round its result to 16 bits, as a plain torch op does.
    step = 4 * unit(case) + (0 if strict else 2 * narrow_unit(case))
    if "hidden" in tensors:
        hidden, weight = tensors["hidden"].double().abs(), tensors["weight"].double().abs()[:classes]
        cast = 2 * narrow_unit(case) if case.narrow_dtype not in (None, case.dtype) else 0  # by autocast
        terms = hidden.reshape(-1, hidden.shape[-1]) @ weight.T
        error = (product_unit(case, hidden.shape[-1]) + cast) * terms + 2 * narrow_unit(case) * z.abs()
    if "bias" in tensors:
        bias = tensors["bias"].double()[:classes]
        z = z + bias
        error = error + step * (_magnitude(z) + _magnitude(bias))
    if (temperature := options.get("temperature")) is not None:
        temperature = torch.as_tensor(temperature, dtype=torch.float64).reshape(-1, 1)
        z, slope = z / temperature, 1 / temperature
        error, slope_error = error / temperature + step * _magnitude(z), step * slope
    if cap := options.get("softcap"):
        error = error + step * _magnitude(z)
        steepest = 1 - torch.tanh((z.abs() - error).clamp(min=0) / cap) ** 2
        tanh = torch.tanh(z / cap)
        z = cap * tanh
        error = error * steepest + step * z.abs() + 4 * unit(case) * cap  # tanh made from exp errs absolutely
        slope_error = slope_error * steepest + slope * (2 * error / cap + step)
        slope = slope * (1 - tanh**2)
    return z, error, slope, slope_error
