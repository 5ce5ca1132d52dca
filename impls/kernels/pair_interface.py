"""What a back end computes for a divergence between two rows: the student's, and the teacher's in ``soft_labels``.

    forward    statistics -> all-gather -> finish, and for the JSD then: mixture -> all-gather
    backward   gradient

The header, ``total`` and the ignored tokens are those of ``interface.py``. Each side has its own peak. ``a`` is the
distance below it on the side that weighs, and ``b`` on the other. ``own`` is 1, or 0 for soft cross-entropy:

    loss = -sum(exp(a) * (b - own * a)) / sum(exp(a)) + log(sum(exp(b))) - own * log(sum(exp(a)))

Where the sides are close those terms cancel, and three sums that were rounded apart would leave only noise. So the
kernels also add up ``excess = exp(b) - exp(a) * (1 + b - a)``, which is never negative, by its series. While it is
small they give ``sum(exp(b))`` as the fp64 sum of it and the other two, and the roundings then cancel with the terms.
"""

from typing import Protocol

from torch import Tensor

from impls.kernels.interface import Rows, Upstream
from impls.kernels.options import DIVERGENCES, Options

FORWARD_KL, REVERSE_KL, JSD, SOFT_CROSS_ENTROPY = range(len(DIVERGENCES))  # only in the second does the student weigh
NEAR = 0.34  # up to here, the series below reach fp32's precision
SMALL_EXCESS = 0.25  # as a part of sum(exp(a))

# A pair's statistics on one shard.
PEAK_A, PEAK_B = 0, 1  # or -inf
SUM_A, SUM_B = 2, 3
CROSS = 4  # sum(exp(a) * (b - own * a))
STATISTICS = 5

# A token's results. ``gap`` is log q - log p, for the student's q and the teacher's p, whose mixture is m.
LOSS, WEIGHT = 0, 1  # WEIGHT is 0 if it is ignored, or 1
SCALE = 2  # 1 / temperature
STUDENT_PEAK, TEACHER_PEAK, STUDENT_SUM, TEACHER_SUM = 3, 4, 5, 6
# dloss/dlogits is SCALE times q - p; or for the reverse KL and the JSD, times q * (score - CENTRE).
CENTRE = 7  # sum(q * score), where the score is the gap, or (1 - beta) * log(q / m)
RESULTS = 8


class PairBackend(Protocol):
    """A module of kernels. None reads the rows of an ignored token."""

    def statistics(self, rows: Rows, target: Tensor, options: Options, out: Tensor) -> None:
        """Write ``out[tokens, STATISTICS]``."""

    def finish(self, messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
        """As in ``interface.py``, into ``out[tokens, RESULTS]``. The JSD's ``LOSS`` and ``CENTRE`` start at 0."""

    def mixture(self, rows: Rows, results: Tensor, options: Options, out: Tensor) -> None:
        """Write this shard's parts of the JSD's ``LOSS`` and ``CENTRE`` into ``out[tokens, 2]``."""

    def gradient(self, rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor) -> None:
        """Write the student's gradient into ``out``, as in ``interface.py``."""
