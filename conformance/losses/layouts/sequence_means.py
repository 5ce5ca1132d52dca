"""A mean over sequences: ``sequences[B, S]`` numbers each token's sequence, and ``kept`` marks those with a loss."""

import torch
from torch import Tensor

from conformance.losses.cases.case import Case


def numbered(case: Case) -> Tensor:
    """Number the batch's sequences: its rows, or the documents that are packed into them. Returns ``[B, S]``."""
    (rows, positions), ends = case.tokens, torch.tensor(case.partition.documents[1:])
    return torch.arange(rows)[:, None] * len(ends) + torch.bucketize(torch.arange(positions), ends, right=True)


def lengths(sequences: Tensor, kept: Tensor) -> Tensor:
    """Count the tokens with a loss in each sequence."""
    return torch.bincount(sequences[kept], minlength=int(sequences.max()) + 1 if sequences.numel() else 0)


def count(sequences: Tensor, kept: Tensor) -> Tensor:
    """Count the sequences that have a token with a loss."""
    return lengths(sequences, kept).count_nonzero()


def shares(sequences: Tensor, kept: Tensor, divisor: Tensor | int | None = None) -> Tensor:
    """Return each token's weight in ``sum(mean of each sequence) / divisor``. By default that is the sequence count."""
    divisor = max(int(count(sequences, kept) if divisor is None else divisor), 1)
    return kept.double() / lengths(sequences, kept)[sequences].clamp(min=1) / divisor
