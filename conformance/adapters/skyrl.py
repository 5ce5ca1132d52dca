"""SkyRL's log-probabilities, entropies and soft cross-entropies."""

import sys
from typing import Any

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32, stand_ins
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.declaration import MESH_DIMS
from conformance.losses.decorator import adapter

MODULE = "skyrl.backends.skyrl_train.distributed.megatron.model_utils"
NEXT_TOKEN: dict[str, Any] = {
    "returns": ("log_probs",),
    "conventions": {"shift": "here", "order": "zigzag", "target": "whole", "result": "whole"},
    "dtypes": UP_TO_FP32,
    "mesh_dims": MESH_DIMS,
    "imports": "megatron.core",
}


@adapter(
    "batch",
    context=loaded_alone(MODULE, within=stand_ins.pinned_copies),
    note=f"bridge: {ALONE}; on a CPU, pin_memory and .cuda() do nothing",
    **NEXT_TOKEN,
)
def skyrl(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    assert shard.mesh is not None
    return sys.modules[MODULE].from_parallel_logits_to_logprobs(
        logits, target, shard.start, shard.stop, shard.mesh.get_group("tp"), cp_group=shard.mesh.get_group("sp")
    )


@adapter("batch", supports={"packed"}, context=loaded_alone(MODULE), note=f"bridge: {ALONE}", **NEXT_TOKEN)
def skyrl_packed(logits: Tensor, target: Tensor, shard: Shard, cu_seqlens: Tensor | None = None) -> Tensor:
    """Call SkyRL's packed form, which takes all documents in one row, and their lengths to unpack the result."""
    assert shard.mesh is not None
    rows, positions = target.shape
    lengths = [[positions] if cu_seqlens is None else cu_seqlens.diff().tolist()] * rows
    boundaries = torch.tensor([0, *(length for row in lengths for length in row)], device=shard.device).cumsum(0)
    return sys.modules[MODULE].from_parallel_logits_to_logprobs_packed_sequences(
        logits.flatten(0, 1)[None],
        target.flatten()[None],
        boundaries,
        positions,
        shard.start,
        shard.stop,
        shard.mesh.get_group("tp"),
        cp_group=shard.mesh.get_group("sp"),
        sub_seq_lengths=lengths,
    )


@adapter(
    returns=("entropy",),
    context=loaded_alone(MODULE, within=stand_ins.megatron_group),
    imports="megatron.core",
    note=f"{stand_ins.GROUP_NOTE}, and {ALONE}",
)
def skyrl_entropy(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    return sys.modules[MODULE].vocab_parallel_entropy(logits)


# The soft cross-entropy for draft heads, over all classes or a top k. Both return only a mean.
SOFT_CE = "skyrl.backends.skyrl_train.mtp.soft_ce"
SOFT: dict[str, Any] = {
    "operation": "distillation",
    "reductions": {"mean"},
    "conventions": {"divergence": "soft_cross_entropy", "top_k": "renormalised", "all_ignored": "zero"},
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(SOFT_CE),
    "note": f"bridge: {ALONE}",
}


def _soft_inputs(student: Tensor, teacher: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return (student, teacher, mask) as SkyRL requires them: with the teacher detached, and always with a mask."""
    return student, teacher.detach(), student.new_ones(student.shape[:-1]).bool() if mask is None else mask


@adapter(supports={"mask"}, **SOFT)
def skyrl_soft(student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None) -> Tensor:
    return sys.modules[SOFT_CE].draft_soft_ce(*_soft_inputs(student, teacher, mask), vocab_parallel_group=shard.group)


@adapter(supports={"mask", "top_k"}, **SOFT)
def skyrl_soft_top_k(
    student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None, top_k: int | None = None
) -> Tensor:
    return sys.modules[SOFT_CE].draft_soft_ce_topk(
        *_soft_inputs(student, teacher, mask), top_k or shard.total, vocab_parallel_group=shard.group
    )


# Log-probabilities and entropy over the classes that sampling kept, from logits or from hidden states.
SUPPORT_REPLAY = "skyrl.backends.skyrl_train.utils.sample_support_replay"
SUPPORT: dict[str, Any] = {
    "returns": ("log_probs", "entropy"),
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(SUPPORT_REPLAY),
    "note": f"bridge: {ALONE}; a case with no candidates passes all the classes",
}


def _scores(
    source: Tensor, target: Tensor, shard: Shard, candidates: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    if candidates is None:
        candidates = torch.arange(shard.total, device=shard.device).expand(*target.shape, shard.total)
    scores = sys.modules[SUPPORT_REPLAY].sample_support_scores(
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


@adapter(supports={"candidates"}, **SUPPORT)
def skyrl_support(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> tuple[Tensor, Tensor]:
    return _scores(logits, target, shard, **options)


@adapter("linear", supports={"candidates", "temperature"}, conventions={"hidden_grad": "partial"}, **SUPPORT)
def skyrl_support_linear(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any
) -> tuple[Tensor, Tensor]:
    return _scores(hidden, target, shard, lm_head_weight=weight, **options)
