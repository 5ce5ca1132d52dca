"""The options that all the losses share, as one object, and every check that needs no other rank."""

from typing import NamedTuple

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "soft_cross_entropy")
MASKED = -1  # the ignore_index of ``mask_as_ids``


class Options(NamedTuple):
    """A call's options, as ops and kernels take them: each field has one type. ``checked`` makes them.

    Tensors come first and strings last. ``Options`` in ``native.h`` has all but the strings, in this order.
    """

    class_weight: Tensor | None  # [V], fp64
    token_temperature: Tensor | None  # [tokens], fp64; it replaces the temperature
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
    with_softmax: bool  # which ignored tokens have too
    raises: bool  # whether a fault that takes all ranks to see is an error, at the price of a host sync, or NaN
    reduction: str
    backend: str


def class_ids(target: Tensor) -> Tensor:
    """The target as kernels take it: int64 and contiguous."""
    return target if target.dtype == torch.int64 and target.is_contiguous() else contiguous_copy(target, torch.int64)


def contiguous_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def check_classes(columns: int, vocab_size: int | None, weights: int | None) -> None:
    """Raise unless all shards' ``columns`` hold ``vocab_size`` classes, with one of the ``weights`` each."""
    if columns == 0:
        raise ValueError("the logits have no classes: their class axis is empty")
    if vocab_size is not None and vocab_size > columns:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have only {columns} columns in all")
    if weights is not None and weights != columns and weights != vocab_size:
        raise ValueError(
            f"class_weight has {weights} entries, but the whole vocabulary has {vocab_size or columns} classes: "
            "every rank passes all of them"
        )
