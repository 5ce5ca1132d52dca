"""The kernels that each back end adds for a linear head of which each token needs only k classes.

    forward    products
    backward   weighted_rows, for the hidden states, the weight and the bias

No kernel adds to memory that another thread writes, so the results are the same bits in every run. Sums are in the
*working dtype*: fp32, or fp64 for fp64 input. An index of -1 stands for nothing, and its row is never read.
"""

from typing import Protocol

from torch import Tensor

NOTHING = -1


class SparseBackend(Protocol):
    """The functions that a back end's module of sparse kernels must provide.

    ``hidden``, ``weight`` and ``source`` have any strides and any floating dtype. The rest is contiguous, and indices
    are int64.
    """

    def products(self, hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
        """Write ``out[t, j] = hidden[t] @ weight[columns[t, j]]``, or 0 where the column is ``NOTHING``."""

    def weighted_rows(self, source: Tensor, rows: Tensor, factors: Tensor, starts: Tensor, out: Tensor) -> None:
        """Write ``out[r] = sum(factors[e] * source[rows[e]] for e in range(starts[r], starts[r + 1]))``.

        ``factors`` has the working dtype, and ``out`` any floating one. An entry outside all ranges has the row
        ``NOTHING``.
        """
