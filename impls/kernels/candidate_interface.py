"""Each back end's kernels for a softmax over a token's *candidates*: the k classes that sampling kept.

A candidate's *column* is its place in this rank's shard, or ``NOTHING`` if the rank does not need it: it is padding,
another shard's, or an ignored token's. A token's *slot* is its target's place among its k candidates.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from impls.kernels.options import Options

PADDING = -1
IGNORED = -2  # the slot of an ignored token; that of a target on another shard is NOTHING


class Located(NamedTuple):
    columns: Tensor  # [tokens, k]
    slots: Tensor  # [tokens]
    reported: Tensor  # [tokens]: an id that is out of range if the token is wrong, and NO_ID if it is ignored
    checksum: Tensor  # [tokens], fp64: of the target and the candidates, in whatever order


class CandidateBackend(Protocol):
    """The functions that a back end's module of kernels for candidates must provide. Ids are int64 and contiguous."""

    def locate(
        self, ids: Tensor, sorted_ids: Tensor, target: Tensor, has_target: bool, width: int, options: Options
    ) -> Located:
        """Find the candidates ``ids[tokens, k]`` in this shard of ``width`` classes.

        ``reported`` has one id per token, for the caller's range check: the lowest if that is below -1; -1 if an id is
        repeated or the target is missing; else the highest. Without ``has_target``, the first candidate serves as one.
        """

    def gather(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        """Read ``logits``, with one or two token axes and any strides, into ``out[tokens, k]``. ``NOTHING`` gives 0."""

    def scatter(self, values: Tensor, columns: Tensor, width: int, out: Tensor) -> None:
        """Write ``values[tokens, k]`` at their columns of the flat ``out[tokens * width + 1]``.

        Its last element may take what has the column ``NOTHING``.
        """
