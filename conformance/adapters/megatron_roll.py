"""Megatron's shift of labels in zigzag order. The loss around it is PyTorch's, so that only the shift is tested."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.adapters import without_cuda
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    "batch",
    supports={"ignore_index", "packed"},
    conventions={"shift": "here", "order": "zigzag"},
    mesh_dims={"dp", "sp"},
    context=without_cuda.current_device,
    imports="megatron.core.transformer.multi_token_prediction",
    note="the shift is Megatron's and the loss PyTorch's; bridge on a CPU: torch.cuda.current_device() is the CPU",
)
def megatron_roll(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100, cu_seqlens: Tensor | None = None
) -> Tensor:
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
