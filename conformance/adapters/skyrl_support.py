"""SkyRL's log-probabilities and entropy over the classes that sampling kept, from logits or from hidden states."""

import sys
from typing import Any

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "skyrl.backends.skyrl_train.utils.sample_support_replay"
SHARED: dict[str, Any] = {
    "returns": ("log_probs", "entropy"),
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(MODULE),
    "note": f"bridge: {ALONE}; a case with no candidates passes all the classes",
}


def _scores(
    source: Tensor, target: Tensor, shard: Shard, candidates: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    if candidates is None:
        candidates = torch.arange(shard.total, device=shard.device).expand(*target.shape, shard.total)
    scores = sys.modules[MODULE].sample_support_scores(
        source,
        target,
        candidates.int(),  # the only dtype that it takes
        vocab_start_index=shard.start,
        vocab_end_index=shard.stop,
        tp_group=shard.group,
        compute_entropy=True,
        entropy_requires_grad=True,
        **options,
    )
    return scores.logprobs, scores.entropy


@adapter(supports={"candidates"}, **SHARED)
def skyrl_support(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> tuple[Tensor, Tensor]:
    return _scores(logits, target, shard, **options)


@adapter("linear", supports={"candidates", "temperature"}, conventions={"hidden_grad": "partial"}, **SHARED)
def skyrl_support_linear(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any
) -> tuple[Tensor, Tensor]:
    return _scores(hidden, target, shard, lm_head_weight=weight, **options)
