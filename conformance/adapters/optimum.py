"""Optimum's sharded loss, through its stand-in for ``F.cross_entropy``."""

import sys
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from conformance.adapters.isolated import import_alone
from conformance.core.declaration import Shard
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.decorator import adapter

MODULE = "optimum.fx.parallelization.parallel_layers.loss"


def _load(shard: Shard) -> None:
    # The loss needs one name from this module, and only for an annotation.
    sys.modules["optimum.fx.parallelization.core"] = SimpleNamespace(ParallelExecutionCtx=object)  # type: ignore[assignment]
    import_alone(MODULE)


@adapter(
    supports={"ignore_index"},
    reductions=REDUCTIONS,
    conventions={"ignore_index": "-100"},
    setup=_load,
    note="bridge: its loss module is loaded without the package around it, which needs Python 3.12",
)
def optimum(logits: Tensor, target: Tensor, shard: Shard, reduction: str = "none", **options: Any) -> Tensor:
    cross_entropy = sys.modules[MODULE].sharded_cross_entropy_wrapper_fn(shard.group)
    return cross_entropy(logits, target, reduction=reduction, **options)
