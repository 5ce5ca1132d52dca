"""AReaL's vocab-parallel log-probabilities and entropy."""

import contextlib
import sys
from types import SimpleNamespace

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.isolated import ALONE, import_alone
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "areal.utils.functional.vocab_parallel"


def _import_module(shard: Shard) -> contextlib.AbstractContextManager[None]:
    sys.modules.setdefault("areal.infra.platforms", SimpleNamespace(is_npu_available=False))  # type: ignore[arg-type]
    import_alone(MODULE)
    return contextlib.nullcontext()


@adapter(
    supports={"temperature"},
    returns=("log_probs", "entropy"),
    dtypes=UP_TO_FP32,
    context=_import_module,
    note=f"bridge: {ALONE}, and told that there is no NPU",
)
def areal(logits: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    return sys.modules[MODULE].gather_logprobs_entropy(logits, target, temperature, shard.group)
