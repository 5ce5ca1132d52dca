"""SkyRL's soft cross-entropy for draft heads, over all classes or a top k. Both return only a mean."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "skyrl.backends.skyrl_train.mtp.soft_ce"
SHARED: dict[str, Any] = {
    "operation": "distillation",
    "reductions": {"mean"},
    "conventions": {"divergence": "soft_cross_entropy", "top_k": "renormalised", "all_ignored": "zero"},
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(MODULE),
    "note": f"bridge: {ALONE}",
}


def _inputs(student: Tensor, teacher: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return (student, teacher, mask) as SkyRL requires them: with the teacher detached, and always with a mask."""
    return student, teacher.detach(), student.new_ones(student.shape[:-1]).bool() if mask is None else mask


@adapter(supports={"mask"}, **SHARED)
def skyrl_soft(student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None) -> Tensor:
    return sys.modules[MODULE].draft_soft_ce(*_inputs(student, teacher, mask), vocab_parallel_group=shard.group)


@adapter(supports={"mask", "top_k"}, **SHARED)
def skyrl_soft_top_k(
    student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None, top_k: int | None = None
) -> Tensor:
    return sys.modules[MODULE].draft_soft_ce_topk(
        *_inputs(student, teacher, mask), top_k or shard.total, vocab_parallel_group=shard.group
    )
