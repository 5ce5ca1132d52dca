"""verl's ``agg_loss``, as a mean over tokens and as a mean over sequences. The caller gives it the global count."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import per_token
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "verl.trainer.ppo.core_algos"
SHARED: dict[str, Any] = per_token.AVERAGED | {
    "supports": {"ignore_index", "num_tokens"},
    "mesh_dims": {"dp"},
    "imports": MODULE,
    "note": f"{per_token.NOTE}; the adapter counts the tokens or sequences of all ranks",
}


@adapter(conventions={"combine": "mean"}, **SHARED)
def verl_token_mean(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    ignore_index: int = -100,
    num_tokens: Tensor | None = None,
) -> Tensor:
    losses, kept = per_token.losses(logits, target, ignore_index), target != ignore_index
    count = per_token.count(kept, shard.group) if num_tokens is None else num_tokens
    return sys.modules[MODULE].agg_loss(losses, kept, "token-mean", shard.world_size, batch_num_tokens=count)


@adapter(conventions={"combine": "mean", "mean_over": "sequences"}, **SHARED)
def verl_sequence_mean(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    ignore_index: int = -100,
    num_tokens: Tensor | None = None,
) -> Tensor:
    losses, kept = per_token.losses(logits, target, ignore_index), target != ignore_index
    count = per_token.count(kept.any(-1), shard.group) if num_tokens is None else num_tokens
    return sys.modules[MODULE].agg_loss(losses, kept, "seq-mean-token-mean", shard.world_size, global_batch_size=count)
