"""Exact cross-entropy losses for sharded logits."""

from impls.fused_linear import linear_cross_entropy
from impls.mesh import mesh_cross_entropy
from impls.placements import CrossEntropyPlacements, infer_cross_entropy_placements
from impls.ppo import FusedLinearForPPO, FusedLinearForPPOFunction
from impls.sequence_parallel import vocab_sequence_parallel_cross_entropy
from impls.vocab_parallel import vocab_parallel_cross_entropy
from impls.wrappers import VocabParallelCrossEntropyLoss, sharded_cross_entropy, sharded_cross_entropy_wrapper_fn

__all__ = [
    "CrossEntropyPlacements",
    "FusedLinearForPPO",
    "FusedLinearForPPOFunction",
    "VocabParallelCrossEntropyLoss",
    "infer_cross_entropy_placements",
    "linear_cross_entropy",
    "mesh_cross_entropy",
    "sharded_cross_entropy",
    "sharded_cross_entropy_wrapper_fn",
    "vocab_parallel_cross_entropy",
    "vocab_sequence_parallel_cross_entropy",
]
