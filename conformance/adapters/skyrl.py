"""SkyRL's log-probabilities of the next token, from logits in zigzag order, and its vocab-parallel entropy."""

import sys
from typing import Any

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32, megatron_group, without_cuda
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
    context=loaded_alone(MODULE, within=without_cuda.pinned_copies),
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
    context=loaded_alone(MODULE, within=megatron_group.lent),
    imports="megatron.core",
    note=f"{megatron_group.NOTE}, and {ALONE}",
)
def skyrl_entropy(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    return sys.modules[MODULE].vocab_parallel_entropy(logits)
