"""The checked options of a loss, in the form that ops and kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "soft_cross_entropy")
MASKED = -1  # the ignore_index of ``mask_as_ids``
NO_ID = -(2**62)  # the ignore_index where one id for each token stands for k of them, as a header reports them


class Options(NamedTuple):
    """One call's options, with a single type for each field. ``_core.arguments.checked`` builds them.

    Tensors come first, and then numbers. The C struct in ``native.h`` has the first two and the numbers, in this order.
    ``checksums.py`` says how the ranks compare them.
    """

    class_weight: Tensor | None  # [V], fp64
    token_temperature: Tensor | None  # [tokens], fp64; it replaces the temperature
    token_weight: Tensor | None  # [tokens], fp64: a factor on each token's loss
    token_count: Tensor | None  # [tokens], fp64: a factor on what each token adds to a mean's divisor
    token_checksum: Tensor | None  # [tokens], fp64: stands for whatever else the ranks must hold alike for each token
    constants: Tensor | None  # [n], fp64: the tensors that belong to no token, to be compared
    hidden_sketch: Tensor | None  # [all tokens, models, 2], fp64: stands for a fused loss's hidden states
    label_smoothing: float
    temperature: float
    softcap: float  # 0 for none
    z_loss: float
    beta: float  # the teacher's weight in the JSD
    divergence: int  # an index of DIVERGENCES
    ignore_index: int
    vocab_start: int
    vocab_size: int  # 0 for all the columns of all the shards
    ignores: bool  # whether ignore_index counts
    soft: bool  # whether soft labels take the target's place
    with_entropy: bool
    with_softmax: bool  # whether the softmax is returned, which ignored tokens need too
    with_predictions: bool
    raises: bool  # whether bad input is an error at once, or only marks the results, since a collective comes first
    checks_on_host: bool  # whether that error is an exception, which on a GPU takes a host sync, or a device assert
    reduction: str
    backend: str
    settings: str  # the call's further options, as text to be compared; empty if there is no other rank
    integer_settings: list[int]  # one for each ``{}`` in that text
    token_shape: list[int]  # as the caller passed them, to be compared


def for_tokens(options: Options, index: Tensor | slice) -> Options:
    """Return the options of the tokens that ``index`` selects."""
    per_token = options.token_temperature, options.token_weight, options.token_count, options.token_checksum
    temperature, weight, count, checksum = (values if values is None else values[index] for values in per_token)
    return options._replace(
        token_temperature=temperature, token_weight=weight, token_count=count, token_checksum=checksum
    )


def class_ids(target: Tensor) -> Tensor:
    """Return the target as int64 and contiguous, copying it only if it is not."""
    return target if target.dtype == torch.int64 and target.is_contiguous() else contiguous_copy(target, torch.int64)


def contiguous_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def check_classes(columns: int, vocab_size: int | None, weights: int | None) -> None:
    """Raise unless ``vocab_size`` and the number of class ``weights`` fit the ``columns`` of all shards together."""
    if columns == 0:
        raise ValueError("the logits have no classes: their class axis is empty")
    if vocab_size is not None and vocab_size > columns:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have only {columns} columns in all")
    if weights is not None and weights != columns and weights != vocab_size:
        raise ValueError(
            f"class_weight has {weights} entries, but the whole vocabulary has {vocab_size or columns} classes: "
            "every rank passes all of them"
        )
