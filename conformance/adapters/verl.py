"""verl's fused linear log-probabilities (not sharded), its vocab-parallel entropy, and the means of ``agg_loss``."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32, per_token, stand_ins
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    "linear",
    supports={"temperature"},
    returns=("log_probs", "entropy"),
    dtypes=UP_TO_FP32,
    world_sizes={1},
    imports="verl.utils.experimental.torch_functional",
)
def verl(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return FusedLinearForPPO()(hidden, weight, target, temperature)


@adapter(
    returns=("entropy",),
    context=stand_ins.megatron_group,
    imports="verl.utils.megatron.tensor_parallel",
    note=stand_ins.GROUP_NOTE,
)
def verl_entropy(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from verl.utils.megatron.tensor_parallel import vocab_parallel_entropy

    return vocab_parallel_entropy(logits)


ALGORITHMS = "verl.trainer.ppo.core_algos"
MEANS: dict[str, Any] = per_token.AVERAGED | {
    "supports": {"ignore_index", "num_tokens"},
    "mesh_dims": {"dp"},
    "imports": ALGORITHMS,
    "note": f"{per_token.NOTE}; the adapter counts the tokens or sequences of all ranks",
}


@adapter(conventions={"combine": "mean"}, **MEANS)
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
    return sys.modules[ALGORITHMS].agg_loss(losses, kept, "token-mean", shard.world_size, batch_num_tokens=count)


@adapter(conventions={"combine": "mean", "mean_over": "sequences"}, **MEANS)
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
    return sys.modules[ALGORITHMS].agg_loss(
        losses, kept, "seq-mean-token-mean", shard.world_size, global_batch_size=count
    )
