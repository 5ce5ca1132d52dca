"""RLinf's vocab-parallel log-probabilities: with the entropy's gradient, and as a smoothed loss without it."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32, stand_ins
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "rlinf.utils.distributed"
SHARED: dict[str, Any] = {
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(MODULE, stubbed=["rlinf.scheduler"], within=stand_ins.megatron_group),
    "imports": "megatron.core",
    "note": f"{stand_ins.GROUP_NOTE}, {ALONE}, and its scheduler, which the loss does not use, is stubbed",
}


@adapter(returns=("entropy", "log_probs"), **SHARED)
def rlinf(logits: Tensor, target: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    return sys.modules[MODULE].vocab_parallel_entropy_and_log_probs(logits, target)


@adapter(supports={"label_smoothing"}, conventions={"smoothing": "others"}, **SHARED)
def rlinf_loss(logits: Tensor, target: Tensor, shard: Shard, label_smoothing: float = 0.0) -> Tensor:
    _, log_probs = sys.modules[MODULE].vocab_parallel_entropy_and_log_probs(
        logits, target, label_smoothing, calculate_entropy_loss=False
    )
    return -log_probs
