"""Megatron Core's losses: vocab-parallel, from a teacher's cached top k, and for multi-token prediction."""

import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.adapters import UP_TO_FP32, per_token, stand_ins
from conformance.adapters.isolated import loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MTP = "megatron.core.transformer.multi_token_prediction"


# Both vocab-parallel losses compute in fp32, so neither is declared for fp64.
@adapter(
    supports={"label_smoothing"},
    conventions={"smoothing": "others"},
    dtypes=UP_TO_FP32,
    imports="megatron.core.tensor_parallel.cross_entropy",
)
def megatron(logits: Tensor, target: Tensor, shard: Shard, label_smoothing: float = 0.0) -> Tensor:
    from megatron.core.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy

    return vocab_parallel_cross_entropy(logits, target, label_smoothing, shard.group)


@adapter(dtypes=UP_TO_FP32, imports="megatron.core.fusions.fused_cross_entropy")
def megatron_fused(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    return fused_vocab_parallel_cross_entropy(logits, target, shard.group)


CACHED_LOGITS = "megatron.training.distillation.cached_logits_loss"
TOP_K: dict[str, Any] = {
    "operation": "top_k_distillation",
    "dtypes": UP_TO_FP32,
    "context": loaded_alone(CACHED_LOGITS, stubbed=["megatron.training", "megatron.training.utils"]),
    "imports": "megatron.core.models.common.language_module.language_module",
    "note": "bridge: its loss module is loaded without the rest of megatron.training",
}


def _top_k_loss(student: Tensor, log_probs: Tensor, ids: Tensor, shard: Shard, tail: bool) -> Tensor:
    """Call ``topk_kl_div``, which takes ``[S, B, V]`` and returns ``[B, S]``, and transpose its result."""
    divergence = sys.modules[CACHED_LOGITS].topk_kl_div
    losses = divergence(student, log_probs, ids, shard.world_size, shard.rank, shard.group, add_ghost_token=tail)
    return losses.transpose(0, 1)


@adapter(conventions={"class_sum": "partial"}, **TOP_K)
def megatron_top_k(student: Tensor, teacher_log_probs: Tensor, teacher_ids: Tensor, shard: Shard) -> Tensor:
    return _top_k_loss(student, teacher_log_probs, teacher_ids, shard, tail=False)


@adapter(conventions={"class_sum": "partial", "top_k": "tail"}, **TOP_K)
def megatron_top_k_tail(student: Tensor, teacher_log_probs: Tensor, teacher_ids: Tensor, shard: Shard) -> Tensor:
    return _top_k_loss(student, teacher_log_probs, teacher_ids, shard, tail=True)


@adapter(
    "batch",
    supports={"ignore_index", "packed"},
    conventions={"shift": "here", "order": "zigzag"},
    mesh_dims={"dp", "sp"},
    context=stand_ins.current_device,
    imports=MTP,
    note="the shift is Megatron's and the loss PyTorch's; bridge on a CPU: torch.cuda.current_device() is the CPU",
)
def megatron_roll(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Shift the labels with Megatron's ``roll_tensor``. The loss is PyTorch's, so that only the shift is tested."""
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    assert shard.mesh is not None
    packing = None if cu_seqlens is None else PackedSeqParams(cu_seqlens_q=cu_seqlens)
    # roll_tensor fills the vacated positions with 0. As Megatron does, roll a mask too, to find those positions.
    labels, mask = (
        roll_tensor(each, cp_group=shard.mesh.get_group("sp"), packed_seq_params=packing)[0]
        for each in (target, torch.ones_like(target))
    )
    labels = labels.masked_fill(mask == 0, ignore_index)
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=ignore_index, reduction="none")
    return losses.view(target.shape)


@adapter(
    "batch",
    supports={"ignore_index", "packed", "ahead"},
    reductions={"mean"},
    conventions={"shift": "here", "order": "zigzag", "combine": "sum", "all_ignored": "zero"},
    dtypes={"fp32"},
    mesh_dims={"dp", "sp"},
    context=stand_ins.current_device,
    imports=MTP,
    note="the shift and the weights are Megatron's, and each token's loss is PyTorch's; bridge: the loss is taken from "
    "its call of MTPLossAutoScaler, and divided by the main head's count as finalize_model_grads does; on a CPU, "
    "torch.cuda.current_device() is the CPU",
)
def megatron_mtp(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    ignore_index: int = -100,
    cu_seqlens: Tensor | None = None,
    ahead: int = 1,
) -> Tensor:
    """Return Megatron's loss for the head that predicts ``ahead`` positions on. ``target`` stands for its ``labels``.

    Without ``calculate_per_token_loss`` Megatron takes a mean of the ranks' means by design, which is not checked.
    """
    assert shard.mesh is not None
    library, kept = sys.modules[MTP], target != ignore_index
    attached: list[Tensor] = []
    main_count = per_token.count(kept, shard.group).clamp(min=1)

    def losses(labels: Tensor, own_logits: Tensor) -> Tensor:
        if len(attached) < ahead - 1:  # a nearer head, which is not judged
            return logits.new_zeros(labels.shape)
        return per_token.losses(own_logits.transpose(0, 1), labels, ignore_index)

    def attach(hidden: Tensor, loss: Tensor) -> Tensor:
        attached.append(loss)
        return hidden

    config = SimpleNamespace(
        mtp_num_layers=ahead,
        mtp_loss_scaling_factor=ahead,  # which it divides by the number of heads
        mtp_detach_heads=False,
        calculate_per_token_loss=True,
    )
    with mock.patch.object(library, "MTPLossAutoScaler", SimpleNamespace(apply=attach)):
        library.process_mtp_loss(
            hidden_states=torch.cat([logits.transpose(0, 1)] * (1 + ahead)),  # [S, B, V] for each head
            labels=target,
            loss_mask=kept.float(),
            output_layer=lambda hidden, **_: (hidden, None),
            output_weight=None,
            runtime_gather_output=None,
            is_training=False,  # which only turns logging off
            compute_language_model_loss=losses,
            config=config,
            cp_group=shard.mesh.get_group("sp"),
            packed_seq_params=None if cu_seqlens is None else library.PackedSeqParams(cu_seqlens_q=cu_seqlens),
        )
    return attached[-1].sum() / main_count
