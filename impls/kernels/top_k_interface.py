"""The kernels that each back end adds for a teacher that is given as its top k.

    forward    choose -> statistics -> all-gather -> finish -> divergence
    backward   gradient -> put

The student's row is reduced to its *chosen* logits, those at the teacher's k ids, and one sum of exponentials from the
cross-entropy's ``statistics``. That sum is over all classes for ``top_k="raw"``. For ``top_k="tail"``, which lumps the
other classes into one, it is over those, so that a small tail is not computed as a difference from 1. The divergence of
those few numbers is taken in fp64. In backward, the cross-entropy's ``gradient`` fills the other classes, and ``put``
writes the chosen ones.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from impls.kernels.interface import Upstream
from impls.kernels.options import Options

KINDS = ("raw", "renormalised", "tail")
RAW, RENORMALISED, TAIL = range(len(KINDS))
PADDING = -1  # an id, which comes with a log-probability of -inf
# A token's probabilities may add up to LARGEST_TOTAL, after each log-probability is multiplied by ROUNDED_DOWN. That
# allows for their having been in bf16, whatever dtype they have now.
LARGEST_TOTAL, ROUNDED_DOWN = 1.01, 1 + 2**-7


class Teacher(NamedTuple):
    log_probs: Tensor  # [tokens, k], fp64
    eps: float  # the machine epsilon of the dtype in which the caller passed them
    kind: int  # an index of KINDS


class TopKBackend(Protocol):
    """The functions that a back end's module of top-k distillation kernels must provide.

    ``ids`` are the teacher's class ids, int64 ``[tokens, k]``, and ``target`` is ``MASKED`` for a masked token.
    """

    def choose(
        self, logits: Tensor, teacher: Teacher, ids: Tensor, sorted_ids: Tensor, target: Tensor, options: Options
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gather the student's logits at the teacher's ids, after any soft cap, as fp64 ``[tokens, k]``.

        A logit is 0 if another shard has it, and -inf for padding. Also returns for each token one id, which the caller
        checks against the vocabulary's range, and an fp64 checksum of its ids and log-probabilities. The one id is
        ``NO_ID`` for a masked token; ``REPEATED_ID`` or ``TOO_PROBABLE`` for those faults; and otherwise the token's
        lowest if that is negative, or its highest.
        """

    def divergence(self, chosen: Tensor, teacher: Teacher, target: Tensor, options: Options, results: Tensor) -> Tensor:
        """Write each token's divergence into ``results``, and return the top k logits' gradients.

        The gradients are fp64 ``[tokens, k]``. ``chosen[ranks, tokens * k]`` is every rank's student logits at the
        teacher's ids, with any stride between ranks. ``results`` arrives from ``finish`` with each token's softmax
        normalisers and a loss of 0, or NaN for invalid arguments. It also gets the gradient coefficients of the classes
        outside the top k. A token's weight is ``INVALID`` for invalid arguments too, and in the reverse KL if the
        student has a tail and the teacher's is lost in the rounding of its log-probabilities.
        """

    def put(self, columns: Tensor, top_k_dlogits: Tensor, results: Tensor, upstream: Upstream, out: Tensor) -> None:
        """Write ``top_k_dlogits`` times the upstream gradient into ``out[tokens, width]``, at this shard's columns."""
