"""A rank's slot in an all-reduce over ranks that hold different tokens: its summed loss and weight, and its header.

Each rank fills its own slot and leaves the others 0, so the all-reduce rounds nothing. The weight travels too: a mean
of the ranks' means is wrong when they keep different numbers of tokens.
"""

import torch
from torch import Tensor

from impls.kernels.interface import HEADER, INVALID, WEIGHT

SUMS = WEIGHT + 1
SLOT = SUMS + HEADER


def write_sums(results: Tensor, counts: bool, slot: Tensor) -> None:
    """Sum the losses and weights that start the rows of ``results[..., n]``.

    If ``counts`` is false, another rank holds the same tokens, and this one only passes on that its input is bad.
    """
    sums = torch.sum(results.view(-1, results.shape[-1])[:, :SUMS], 0, out=slot[:SUMS])
    if not counts:
        sums.masked_fill_(sums != INVALID, 0)
