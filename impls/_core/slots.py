"""A rank's *slot* in the all-reduce of a loss: its summed loss, its summed weight, and a summary of its arguments.

Each rank fills its own slot and leaves the others 0, so the all-reduce rounds nothing. The weight travels too: a mean
of the ranks' means is wrong when they keep different numbers of tokens.
"""

import torch
from torch import Tensor

from impls.kernels.interface import HEADER, INVALID, WEIGHT

SUMS = WEIGHT + 1
SLOT = SUMS + HEADER


def write_sums(results: Tensor, counts: bool, slot: Tensor) -> None:
    """Write into ``slot`` the sums of the tokens' losses and weights, the first two columns of ``results[..., n]``.

    If ``counts`` is false, another rank holds the same tokens, so this one writes 0, unless a sum marks bad input.
    """
    sums = torch.sum(results.view(-1, results.shape[-1])[:, :SUMS], 0, out=slot[:SUMS])
    if not counts:
        sums.masked_fill_(sums != INVALID, 0)
