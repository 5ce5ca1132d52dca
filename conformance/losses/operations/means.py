"""Means in which tokens weigh differently: a mean over sequences, and the wrong means that fault hypotheses try."""

import torch
from torch import Tensor

from conformance.losses import layouts
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs
from conformance.losses.layouts import sequence_means
from conformance.losses.tolerances import rounding


def divisor(case: Case, inputs: Inputs) -> Tensor:
    """Return a mean's denominator: the count of kept tokens, or the sum of their class weights. It is 1 if no mean."""
    if case.problem.reduction != "mean":
        return torch.ones((), dtype=torch.float64)
    if "class_weight" in inputs.tensors and inputs.ids is not None:
        return inputs.tensors["class_weight"].double()[inputs.ids[inputs.kept]].sum()
    return inputs.kept.sum().double()


def upstream_of_one_copy(case: Case, inputs: Inputs) -> dict[str, Tensor]:
    """Return the fp64 upstream gradients for the reference, which computes only one copy of the tokens.

    A mean over ``Problem.copies`` copies divides the loss's upstream gradient by their number.
    """
    share = case.problem.copies if case.problem.reduction == "mean" else 1
    return {name: value.double() / (share if name == "loss" else 1) for name, value in inputs.upstream.items()}


def shares(case: Case, inputs: Inputs) -> Tensor | None:
    """Return each token's weight in the mean, fp64 ``[tokens]``, or None if the mean is a plain one over tokens."""
    if inputs.shares is not None:
        return inputs.shares.expand(case.tokens).reshape(-1)
    sequences = layouts.of(case).sequences(case)
    return None if sequences is None else sequence_means.shares(sequences, inputs.kept).reshape(-1)


def weighted(case: Case, inputs: Inputs, losses: Tensor) -> Tensor | None:
    """Reduce ``losses[tokens]`` as ``shares`` says, in their own dtype, or return None for a plain mean."""
    if inputs.shares is not None:
        return (losses * inputs.shares.reshape(-1).to(losses)).sum()
    if (sequences := layouts.of(case).sequences(case)) is None or not inputs.kept.any():
        return None
    lengths = sequence_means.lengths(sequences, inputs.kept).to(losses.device)
    sums = torch.zeros_like(lengths, dtype=torch.float64).index_add(
        0, sequences.reshape(-1).to(lengths), losses.double()
    )
    return (sums.to(losses) / lengths.clamp(min=1)).sum() / int(lengths.count_nonzero())


def roundoff(case: Case, strict: bool) -> float:
    """Return the relative error that the two divisions of a mean over sequences may add in 16 bits, in any order."""
    return 0.0 if strict or layouts.of(case).sequences(case) is None else 3 * rounding.narrow_unit(case)
