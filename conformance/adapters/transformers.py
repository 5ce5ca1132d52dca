"""The loss of Hugging Face's causal language models, with its own shift. It is not sharded."""

import sys

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "transformers.loss.loss_utils"


@adapter(
    "batch",
    supports={"ignore_index", "num_tokens"},
    reductions={"mean"},
    conventions={"shift": "here"},
    dtypes=UP_TO_FP32,
    world_sizes={1},
    imports=MODULE,
)
def transformers(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    ignore_index: int = -100,
    num_tokens: Tensor | None = None,
) -> Tensor:
    return sys.modules[MODULE].ForCausalLMLoss(
        logits, target, shard.total, num_items_in_batch=num_tokens, ignore_index=ignore_index
    )
