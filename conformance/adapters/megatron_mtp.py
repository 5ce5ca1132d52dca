"""Megatron's loss for a head of multi-token prediction, with ``calculate_per_token_loss``.

The target stands for Megatron's ``labels``, so its k-th head predicts k positions ahead. Without
``calculate_per_token_loss`` Megatron takes a mean of the ranks' means by design, which is not checked.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from conformance.adapters import per_token, without_cuda
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "megatron.core.transformer.multi_token_prediction"


@adapter(
    "batch",
    supports={"ignore_index", "packed", "ahead"},
    reductions={"mean"},
    conventions={"shift": "here", "order": "zigzag", "combine": "sum", "all_ignored": "zero"},
    dtypes={"fp32"},
    mesh_dims={"dp", "sp"},
    context=without_cuda.current_device,
    imports=MODULE,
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
    assert shard.mesh is not None
    library, kept = sys.modules[MODULE], target != ignore_index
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
