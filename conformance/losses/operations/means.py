"""How a loss averages its tokens: by their count, by class weights, or sequence by sequence."""

import torch
from torch import Tensor

from conformance.losses import layouts
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs
from conformance.losses.layouts import sequence_means
from conformance.losses.tolerances import rounding


def divisor(case: Case, inputs: Inputs) -> Tensor:
    """Return a mean's denominator: the count of tokens with a loss, or their summed class weights. 1 if not a mean."""
    if case.problem.reduction != "mean":
        return torch.ones((), dtype=torch.float64)
    if "class_weight" in inputs.tensors and inputs.ids is not None:
        return inputs.tensors["class_weight"].double()[inputs.ids[inputs.kept]].sum()
    return inputs.kept.sum().double()


def upstream_of_one_copy(case: Case, inputs: Inputs) -> dict[str, Tensor]:
    """Return the fp64 upstream gradients for the reference, which computes the tokens once however often they repeat.

    If the ranks take a mean over ``Problem.copies`` repeats, the loss's upstream gradient is divided by that number.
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
    """Return the sum of ``losses[tokens]`` weighted as by ``shares``, in their own dtype, or None for a plain mean."""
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
    """Return the relative error that token weights or a mean over sequences may add in 16 bits, in any order."""
    is_weighted = "token_weight" in case.problem.options or layouts.of(case).sequences(case) is not None
    return 3 * rounding.narrow_unit(case) if is_weighted and not strict else 0.0
