"""Unsloth's next-token loss, which is fused with the head and is not sharded."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import ALONE, loaded_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "unsloth_zoo.fused_losses.cross_entropy_loss"
PATCHES = "unsloth_zoo.temporary_patches.common"  # loaded alone too, since its package would patch transformers


@adapter(
    "batch",
    head="linear",
    supports={"bias", "temperature", "softcap", "label_smoothing", "ignore_index", "num_tokens"},
    reductions={"mean"},
    conventions={"shift": "here", "all_ignored": "zero"},
    dtypes=UP_TO_FP32,
    world_sizes={1},
    context=loaded_alone(PATCHES, within=loaded_alone(MODULE)),
    cpu_env={"UNSLOTH_FORCE_CPU": "1", "TORCHDYNAMO_DISABLE": "1"},
    note=f"bridge: {ALONE}; on a CPU, UNSLOTH_FORCE_CPU is set, and its compiled helpers run eagerly",
)
def unsloth(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    bias: Tensor | None = None,
    num_tokens: Tensor | None = None,
    **options: Any,
) -> Tensor:
    names = {"temperature": "logit_scale_divide", "softcap": "logit_softcapping"}
    keywords = {names.get(name, name): value for name, value in options.items()}
    return sys.modules[MODULE].unsloth_fused_ce_loss(None, hidden, weight, bias, target, n_items=num_tokens, **keywords)
