"""The distillation kernels that each back end implements. A *pair* is a student's row and a teacher's.

    forward    statistics -> all-gather -> finish, and for the JSD then: mixture -> all-gather
    backward   gradient

The teacher's logits are in ``Rows.soft_labels``. Headers, ignored tokens and the soft cap are as in ``interface.py``.
``a`` and ``b`` are logits less their row's maximum, after the temperature and any cap. ``a`` is of the model whose
probabilities weight the sum: the student in the reverse KL, and otherwise the teacher. ``b`` is of the other model.
With ``own`` 1 for a KL, and 0 for soft cross-entropy:

    loss = -sum(exp(a) * (b - own * a)) / sum(exp(a)) + log(sum(exp(b))) - own * log(sum(exp(a)))

Where the models are close these terms cancel, and three separately rounded sums would leave only noise. So the
kernels also add up ``excess = exp(b) - exp(a) * (1 + b - a)``, which is never negative, by its Taylor series. While it
is small, they compute ``sum(exp(b))`` in fp64 from it and the other two sums, so that their roundings cancel too.
"""

from typing import Protocol

from torch import Tensor

from impls.kernels.interface import Rows, Upstream, Valid
from impls.kernels.options import DIVERGENCES, Options

FORWARD_KL, REVERSE_KL, JSD, SOFT_CROSS_ENTROPY = range(len(DIVERGENCES))
NEAR = 0.34  # for |x| up to this, the Taylor series of the excess reaches fp32's precision
NO_MASS = -745.0  # fp64's exp is 0 below this. A class whose ``a`` is above it, and whose ``b`` is -inf, costs infinity
SMALL_EXCESS = 0.25  # the excess counts as small below this fraction of sum(exp(a))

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
    """The functions that a back end's module of distillation kernels must provide.

    They need not read an ignored token's logits.
    """

    def statistics(self, rows: Rows, target: Tensor, options: Options, out: Tensor) -> None:
        """Write each token's student and teacher softmax maxima and sums into ``out[tokens, STATISTICS]``.

        They cover this vocabulary shard only.
        """

    def finish(self, messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
        """Merge all shards' maxima and sums into each token's divergence and softmax normalisers.

        ``messages`` holds for each rank a header, by which its arguments are checked, and its output of ``statistics``.
        ``out`` is ``[tokens, RESULTS]``. The JSD's ``LOSS`` and ``CENTRE`` start at 0. Invalid headers make the
        loss NaN and the weight ``INVALID``.
        """

    def mixture(self, rows: Rows, results: Tensor, options: Options, out: Tensor) -> None:
        """Write this shard's part of each token's JSD, and of a sum for its gradient, into ``out[tokens, 2]``.

        That sum is ``CENTRE``. ``results``, from ``finish``, holds both models' whole-vocabulary softmax normalisers.
        """

    def gradient(self, rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor) -> None:
        """Write the gradient of the student's logits into ``out``, which has their shape and any strides."""
