"""ms-swift's vocab-parallel log-probabilities with entropy, and its KL divergence."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32, stand_ins
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "swift.megatron.trainers.vocab_parallel_utils"
SHARED: dict[str, Any] = {
    "context": loaded_alone(MODULE, within=stand_ins.megatron_group),
    "imports": "megatron.core",
    "note": f"{stand_ins.GROUP_NOTE}, and {ALONE}",
}


@adapter(
    supports={"ignore_index"},
    returns=("log_probs", "entropy"),
    conventions={"ignore_index": "-100"},
    dtypes=UP_TO_FP32,
    **SHARED,
)
def swift(logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100) -> tuple[Tensor, Tensor]:
    return sys.modules[MODULE].compute_logps_and_entropy_from_logits(logits, target, compute_entropy=True)


@adapter(operation="distillation", **SHARED)
def swift_kl(student: Tensor, teacher: Tensor, shard: Shard) -> Tensor:
    """Call ms-swift's KL divergence on log-probabilities from its own log-softmax, as its trainers do."""
    library = sys.modules[MODULE]
    return library.vocab_parallel_kl_div(
        library.vocab_parallel_log_softmax(student), library.vocab_parallel_log_softmax(teacher)
    )
