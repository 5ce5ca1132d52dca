"""Megatron's distillation from a teacher's cached top k. It takes ``[S, B, V]`` and returns ``[B, S]``."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "megatron.training.distillation.cached_logits_loss"
UNUSED = ("megatron.training", "megatron.training.utils")
SHARED: dict[str, Any] = {
    "operation": "top_k_distillation",
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(MODULE, UNUSED),
    "imports": "megatron.core.models.common.language_module.language_module",
    "note": "bridge: its loss module is loaded without the rest of megatron.training",
}


def _loss(student: Tensor, log_probs: Tensor, ids: Tensor, shard: Shard, tail: bool) -> Tensor:
    divergence = sys.modules[MODULE].topk_kl_div
    losses = divergence(student, log_probs, ids, shard.world_size, shard.rank, shard.group, add_ghost_token=tail)
    return losses.transpose(0, 1)


@adapter(conventions={"class_sum": "partial"}, **SHARED)
def megatron_top_k(student: Tensor, teacher_log_probs: Tensor, teacher_ids: Tensor, shard: Shard) -> Tensor:
    return _loss(student, teacher_log_probs, teacher_ids, shard, tail=False)


@adapter(conventions={"class_sum": "partial", "top_k": "tail"}, **SHARED)
def megatron_top_k_tail(student: Tensor, teacher_log_probs: Tensor, teacher_ids: Tensor, shard: Shard) -> Tensor:
    return _loss(student, teacher_log_probs, teacher_ids, shard, tail=True)
