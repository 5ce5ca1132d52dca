"""Exact losses for sharded logits: cross-entropy, distillation, log-probabilities and entropy."""

from impls.distillation import vocab_parallel_distillation
from impls.fused_distillation import linear_distillation
from impls.fused_linear import linear_cross_entropy
from impls.huggingface import CausalLMLoss, causal_lm_loss, fuse_head, fuse_trainer, unfuse_head
from impls.log_probs import linear_log_probs, vocab_parallel_entropy, vocab_parallel_log_probs
from impls.mesh import mesh_cross_entropy
from impls.next_token import linear_next_token_cross_entropy, next_token_cross_entropy
from impls.placements import CrossEntropyPlacements, infer_cross_entropy_placements
from impls.ppo import FusedLinearForPPO, FusedLinearForPPOFunction
from impls.reductions import reduce_tokens
from impls.sequence_parallel import vocab_sequence_parallel_cross_entropy
from impls.top_k import vocab_parallel_top_k_distillation
from impls.vocab_parallel import vocab_parallel_cross_entropy
from impls.wrappers import VocabParallelCrossEntropyLoss, sharded_cross_entropy, sharded_cross_entropy_wrapper_fn

__all__ = [
    "CausalLMLoss",
    "CrossEntropyPlacements",
    "FusedLinearForPPO",
    "FusedLinearForPPOFunction",
    "VocabParallelCrossEntropyLoss",
    "causal_lm_loss",
    "fuse_head",
    "fuse_trainer",
    "infer_cross_entropy_placements",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_log_probs",
    "linear_next_token_cross_entropy",
    "mesh_cross_entropy",
    "next_token_cross_entropy",
    "reduce_tokens",
    "sharded_cross_entropy",
    "sharded_cross_entropy_wrapper_fn",
    "unfuse_head",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_distillation",
    "vocab_parallel_entropy",
    "vocab_parallel_log_probs",
    "vocab_parallel_top_k_distillation",
    "vocab_sequence_parallel_cross_entropy",
]
