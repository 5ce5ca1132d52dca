"""Unsloth's next-token loss, which is fused with the head and is not sharded."""

import contextlib
import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import ALONE, import_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "unsloth_zoo.fused_losses.cross_entropy_loss"


def _loaded(shard: Shard) -> contextlib.AbstractContextManager[None]:
    import_alone("unsloth_zoo.temporary_patches.common")  # whose package would patch transformers
    import_alone(MODULE)
    return contextlib.nullcontext()


@adapter(
    "batch",
    head="linear",
    supports={"bias", "temperature", "softcap", "label_smoothing", "ignore_index", "num_tokens"},
    reductions={"mean"},
    conventions={"shift": "here", "all_ignored": "zero"},
    dtypes=UP_TO_FP32,
    world_sizes={1},
    context=_loaded,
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
