"""OpenRLHF's means over tokens and over sequences, and its language-model loss under ring attention."""

import sys
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from conformance.adapters import per_token
from conformance.adapters.isolated import ALONE, import_alone, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE, COUNTS = "openrlhf.models.loss", "openrlhf.utils.loss_utils"
LOADED = loaded_alone(MODULE, stubbed=["deepspeed"])
BRIDGE = f"bridge: {ALONE}, and DeepSpeed, which the loss does not use, is stubbed"
MEANS: dict[str, Any] = per_token.AVERAGED | {
    "supports": {"ignore_index", "num_tokens"},
    "mesh_dims": {"dp"},
    "context": LOADED,
    "note": f"{per_token.NOTE}; {BRIDGE}",
}


def _mean(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    over_tokens: bool,
    ignore_index: int = -100,
    num_tokens: Tensor | None = None,
) -> Tensor:
    """Call ``aggregate_loss`` with the counts of ``get_loss_batch_info``, as OpenRLHF's trainers do."""
    kept = target != ignore_index
    counts = import_alone(COUNTS).get_loss_batch_info(
        SimpleNamespace(ds_device_mesh=shard.mesh), kept, batch_num_tokens=num_tokens, global_batch_size=num_tokens
    )
    losses = per_token.losses(logits, target, ignore_index)
    return sys.modules[MODULE].aggregate_loss(losses, kept, over_tokens, **counts)


@adapter(conventions={"combine": "mean"}, **MEANS)
def openrlhf_token_mean(logits: Tensor, target: Tensor, shard: Shard, reduction: str, **options: Any) -> Tensor:
    return _mean(logits, target, shard, over_tokens=True, **options)


@adapter(conventions={"combine": "mean", "mean_over": "sequences"}, **MEANS)
def openrlhf_sequence_mean(logits: Tensor, target: Tensor, shard: Shard, reduction: str, **options: Any) -> Tensor:
    return _mean(logits, target, shard, over_tokens=False, **options)


@adapter(
    "batch",
    supports={"ignore_index"},
    reductions={"mean"},
    conventions={"shift": "here", "target": "whole", "ignore_index": "-100", "all_ignored": "zero"},
    dtypes={"fp32"},  # its models cast their logits
    mesh_dims={"sp"},
    context=LOADED,
    note=BRIDGE,
)
def openrlhf_lm(logits: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int = -100) -> Tensor:
    assert shard.mesh is not None
    return sys.modules[MODULE].GPTLMLoss(shard.mesh.get_group("sp"))(logits, target)
