"""NVIDIA ModelOpt's distillation losses for Megatron. They take ``[S, B, V]`` and return ``[B, S]``."""

import sys
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32, stand_ins
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "modelopt.torch.distill.plugins.megatron"
UNUSED = ("modelopt.torch.distill", "modelopt.torch.distill.config", "modelopt.torch.quantization.nn")
SHARED: dict[str, Any] = {
    "operation": "distillation",
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(MODULE, UNUSED, stand_ins.megatron_group),
    "imports": "megatron.core",
    "note": f"{stand_ins.GROUP_NOTE}, and {ALONE}",
}


def _loss(kind: str, student: Tensor, teacher: Tensor, shard: Shard, **options: Any) -> Tensor:
    config = SimpleNamespace(tensor_model_parallel_size=shard.world_size)  # the only field that the loss reads
    losses, _, _ = getattr(sys.modules[MODULE], kind)(config, **options)(student, teacher)
    return losses.transpose(0, 1)


@adapter(supports={"temperature"}, conventions={"class_sum": "partial"}, **SHARED)
def modelopt(student: Tensor, teacher: Tensor, shard: Shard, **options: Any) -> Tensor:
    return _loss("LogitsKLLoss", student, teacher, shard, **options)


@adapter(supports={"temperature"}, conventions={"divergence": "reverse_kl", "class_sum": "partial"}, **SHARED)
def modelopt_reverse(student: Tensor, teacher: Tensor, shard: Shard, **options: Any) -> Tensor:
    return _loss("LogitsKLLoss", student, teacher, shard, reverse=True, **options)


@adapter(supports={"temperature", "top_k"}, conventions={"top_k": "renormalised"}, **SHARED)
def modelopt_top_k(student: Tensor, teacher: Tensor, shard: Shard, top_k: int | None = None, **options: Any) -> Tensor:
    return _loss("TopKLogitsKLLoss", student, teacher, shard, top_k=top_k or shard.total, **options)
