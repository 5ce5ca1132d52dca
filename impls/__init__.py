"""Exact cross-entropy losses for sharded logits."""

from impls.vocab_parallel import vocab_parallel_cross_entropy
from impls.wrappers import (
    VocabParallelCrossEntropyLoss,
    sharded_cross_entropy,
    sharded_cross_entropy_wrapper_fn,
)

__all__ = [
    "VocabParallelCrossEntropyLoss",
    "sharded_cross_entropy",
    "sharded_cross_entropy_wrapper_fn",
    "vocab_parallel_cross_entropy",
]
