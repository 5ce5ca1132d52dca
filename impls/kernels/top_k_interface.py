"""What a back end computes for a teacher that arrives as its top k, beside the kernels of ``interface.py``.

    forward    choose -> statistics -> all-gather -> finish -> divergence
    backward   gradient -> put

The student's row comes down to the k chosen logits and one sum, which ``statistics`` takes: over all classes for
"raw", and over the others for "tail", so that a small tail is no difference from 1. The divergence of those few
numbers is taken in fp64. ``gradient`` is then right for the other classes, and ``put`` writes the chosen ones'.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from impls.kernels.interface import Upstream
from impls.kernels.options import Options

KINDS = ("raw", "renormalised", "tail")
RAW, RENORMALISED, TAIL = range(len(KINDS))
PADDING = -1  # an id, which comes with a log-probability of -inf
LARGEST_LOG_PROB = 0.01  # above 0 by more than any rounding
NO_ID = -(2**62)  # what ``choose`` reports for a masked token


class Teacher(NamedTuple):
    log_probs: Tensor  # [tokens, k], fp64
    eps: float  # of the dtype in which they came
    kind: int  # an index of KINDS


class TopKBackend(Protocol):
    """A module of kernels. ``ids`` are int64 ``[tokens, k]``, and ``target`` is ``MASKED`` for a masked token."""

    def choose(
        self, logits: Tensor, teacher: Teacher, ids: Tensor, sorted_ids: Tensor, target: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        """Return the logits at the ids, fp64 ``[tokens, k]``, and one id for each token, for the header to judge.

        ``logits`` are those of ``Rows``. A logit is 0 if another shard has it, and -inf for padding. The one id is the
        lowest if that is negative, and otherwise the highest. It is -1 if an id is there twice, or if the teacher
        has logits where it needs log-probabilities.
        """

    def divergence(self, chosen: Tensor, teacher: Teacher, target: Tensor, options: Options, results: Tensor) -> Tensor:
        """Complete the ``results`` of ``finish``, and return the chosen logits' gradients, fp64 ``[tokens, k]``.

        ``chosen`` is ``[ranks, tokens * k]``, with any stride between the ranks. The results come from a target in
        which every token is ignored, so their loss only says whether the headers are sound: it is 0 or NaN.
        """

    def put(self, columns: Tensor, top_k_dlogits: Tensor, results: Tensor, upstream: Upstream, out: Tensor) -> None:
        """Write ``slopes`` times the upstream gradient into ``out[tokens, width]``, at those columns that exist."""
